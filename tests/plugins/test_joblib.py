import os
import time

import pytest

from granules import Runtime

joblib = pytest.importorskip("joblib")
pytest.importorskip("granules_plugins.joblib")
Parallel, delayed = joblib.Parallel, joblib.delayed


def test_a_given_runtime_runs_the_calls_within_n_jobs(tmp_path):
    def crowd(n):
        (tmp_path / str(n)).touch()
        time.sleep(0.01)
        seen = len(os.listdir(tmp_path))
        (tmp_path / str(n)).unlink()
        return seen

    def nested(n):
        return set(Parallel(2)(delayed(os.getpid)() for _ in range(n))) == {os.getpid()}

    with Runtime(nodes=1, threads=4) as rt, joblib.parallel_config("granules", runtime=rt):
        rt._engine.cores = 4
        assert max(Parallel(2)(delayed(crowd)(n) for n in range(12))) <= 2
        assert Parallel()(delayed(nested)(3) for _ in range(2)) == [True, True]
        assert Parallel(1)([delayed(os.getpid)()]) == [os.getpid()]
        lazy = Parallel(return_as="generator")(delayed(abs)(-n) for n in range(300))
        unordered = Parallel(return_as="generator_unordered")(delayed(abs)(n) for n in range(9))
        assert (sorted(unordered), list(lazy)) == (list(range(9)), list(range(300)))
        with Parallel() as parallel:
            with pytest.raises(ZeroDivisionError):
                parallel([delayed(divmod)(1, 0)])
            assert parallel([delayed(abs)(-1)]) == [1]


def test_its_own_runtime_stays_warm_and_an_error_ends_the_other_calls(output):
    lines = output("""
        import os, time
        from joblib import Parallel, delayed
        import granules, granules_plugins.joblib

        def where():
            time.sleep(0.05)
            return os.getpid(), os.environ["OPENBLAS_NUM_THREADS"]

        for name in "OMP", "OPENBLAS", "MKL", "BLIS":
            os.environ.pop(f"{name}_NUM_THREADS", None)
        run = lambda calls: Parallel(2, backend="granules")(calls)
        pids, caps = zip(*run([delayed(where)()] * 4), *run([delayed(where)()] * 4))
        print(len(set(pids)), set(caps) == {str(max(granules.usable_cores() // 2, 1))})
        try:
            run([delayed(time.sleep)(600), delayed(divmod)(1, 0)])
        except ZeroDivisionError:
            print(run([delayed(abs)(-1)]))
    """)
    assert lines == ["2 True", "[1]"]


def test_a_grid_search_finds_what_it_finds_in_one_process():
    pytest.importorskip("sklearn")
    from sklearn.datasets import make_classification
    from sklearn.linear_model import RidgeClassifier
    from sklearn.model_selection import GridSearchCV

    data = make_classification(4000, 20, random_state=0)

    def scores(n_jobs):
        search = GridSearchCV(RidgeClassifier(), {"alpha": [0.1, 1e3, 1e5]}, cv=3, n_jobs=n_jobs)
        return search.fit(*data).cv_results_["mean_test_score"]

    with Runtime(nodes=1) as rt, joblib.parallel_config("granules", runtime=rt):
        assert scores(2) == pytest.approx(scores(1))
        assert rt.bsp(lambda ctx: "sklearn" in __import__("sys").modules, size=1) == [True]


def test_an_initializer_runs_before_the_calls(output):
    lines = output("""
        from joblib import Parallel, delayed, parallel_config
        import granules_plugins.joblib

        model = None

        def load(name):
            global model
            model = name

        calls = [delayed(lambda: model)()] * 2
        with parallel_config("granules", initializer=load, initargs=("a",)):
            print(*Parallel(2)(calls))
        with parallel_config("granules"), Parallel(2, initializer=load, initargs=("b",)) as run:
            try:
                run([delayed(divmod)(1, 0)])
            except ZeroDivisionError:
                print(*run(calls))
            try:
                Parallel(2, initializer=load, initargs=("c",))(calls)
            except ValueError as error:
                print("a block of its own" in str(error))
        print(*Parallel(2, backend="granules")(calls))
    """)
    assert lines == ["a a", "b b", "True", "None None"]
