"""Files with a title, names and rows of units, as data loggers write them."""

import pytest

from granules import TaskError, dataset


@pytest.mark.parametrize("title", ["TOA5,st,CR1000", "Station,north,mast"])
@pytest.mark.parametrize("name", ["T", "AirTemperature_Avg"])
def test_the_advice_for_a_loggers_file_has_its_names(rt, tmp_path, title, name):
    rows = f"TIMESTAMP,RECORD,{name}\nTS,RN,C\n,,Avg\n2024-01-01,0,1.5\n2024-01-02,1,1.6\n"
    (path := tmp_path / "t.csv").write_text(f"{title}\n{rows}")
    with pytest.raises(TaskError, match=rf"skip=4 .*\['TIMESTAMP', 'RECORD', '{name}'\]") as caught:
        rt.submit(lambda ctx: ctx.load("in"), datasets={"in": dataset("csv", path)}).result(60)
    assert "TOA5" not in str(caught.value)
