import enum
import subprocess
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, namedtuple
from datetime import UTC, date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from granules import GranulesError
from granules.operators import Window
from granules.wire import code, codec
from granules.wire.protocol import frames


def capture(value, pickler=None):
    """What a transport would hold once `send` has returned."""
    encoded, _, buffers = codec.encode(value, pickler)
    return frames.dumps(encoded), [codec.copy(buffer) for buffer in buffers]


def deliver(frame, buffers):
    return codec.decode(codec.attach(frames.unpack(frame), buffers))


def travel(value, pickler=None):
    return deliver(*capture(value, pickler))


def from_host(on_buffer):
    return code.Pickler(on_buffer=on_buffer)


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, np.ndarray):
        if got.dtype.isnative and not sent.dtype.isnative:  # numpy's own pickles may swap bytes
            sent = sent.astype(sent.dtype.newbyteorder("="))
        assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
        assert got.flags.writeable and got.flags.aligned
        assert not np.may_share_memory(got, sent)
        if sent.dtype.hasobject or sent.dtype.names or np.ma.isMaskedArray(sent):
            assert repr(got.tolist()) == repr(sent.tolist())
        else:
            assert got.tobytes() == sent.tobytes()
    elif isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, set | frozenset):
        assert got == sent
    else:
        assert repr(got) == repr(sent)


def read_only(array):
    array = array.view()
    array.flags.writeable = False
    return array


def unaligned(array):
    if array.dtype.hasobject:
        return array
    return np.frombuffer(bytearray(1) + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


LAYOUTS = {
    "plain": lambda a: a,
    "strided": lambda a: a[::2, ::-1],
    "fortran": np.asfortranarray,
    "permuted": lambda a: a.reshape(2, -1, 4).transpose(1, 0, 2),
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "read-only": read_only,
    "read-only fortran": lambda a: read_only(np.asfortranarray(a)),
    "unaligned": unaligned,
    "0-d": lambda a: a[1, 1, ...],
    "empty": lambda a: a[:0],
    "masked": lambda a: np.ma.array(a, mask=np.arange(a.size).reshape(a.shape) % 3 == 0),
    "read-only subclass": lambda a: read_only(a.view(np.recarray)),
}
DTYPES = ["?", "u1", "i8", "f2", "f8", "c16", ">i4", "M8[s]", "m8[ms]", "U3", "S3", "O", "i1,f8"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_array_arrives_equal_writable_aligned_and_apart(dtype, layout):
    for rows in (4, 9000 if dtype in ("u1", "f8", ">i4", "M8[s]") else 600):
        array = LAYOUTS[layout]((np.arange(rows * 4) % 251).astype(dtype).reshape(rows, 4))
        assert_same(travel(array), array)
        assert_same(travel(array, from_host), array)
        assert_same(travel((1, array)), (1, array))
        assert_same(travel({"nested": [array]}), {"nested": [array]})


@pytest.mark.parametrize("layout", ["plain", "fortran", "read-only", "0-d", "empty"])
def test_a_contiguous_array_keeps_its_byte_order(layout):
    assert travel(LAYOUTS[layout](np.ones((4, 4), ">f8"))).dtype.str == ">f8"


dtypes = arrays.scalar_dtypes().map(lambda dtype: dtype.newbyteorder("="))
atoms = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.complex_numbers()
    | st.text(st.characters())
    | st.binary()
    | st.binary().map(bytearray)
    | st.frozensets(st.integers())
    | dtypes.flatmap(lambda dtype: arrays.from_dtype(dtype).map(lambda x: np.array(x, dtype)[()]))
    | arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
    | st.sampled_from([b"x" * codec.LARGE, "é" * codec.LARGE, np.arange(codec.LARGE)])
)
values = st.recursive(
    atoms,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@settings(max_examples=120)
@given(values, st.sampled_from([None, from_host]))
def test_nested_values_keep_their_types_and_contents(value, pickler):
    assert_same(travel(value, pickler), value)


@pytest.mark.parametrize("tag", range(10))
def test_a_value_that_looks_encoded_is_just_a_value(tag):
    for value in [[tag], [tag, b"x"], [tag, "d", (1,), None], ([tag],), {"a": [tag]}, (tag,)]:
        assert_same(travel(value), value)


@pytest.mark.parametrize("letter", "?bBhHiIlLqQefdgFDG")
def test_numpy_scalars_keep_their_type(letter):
    scalar = np.dtype(letter).type(1)
    assert_same(travel(scalar), scalar)
    assert_same(travel((scalar, 1)), (scalar, 1))


@pytest.mark.parametrize("base", [int, float, str, bytes, tuple, list, dict, set])
def test_a_subclass_of_a_built_in_keeps_its_type_and_attributes(base):
    class Mine(base):
        pass

    value = Mine()
    value.note = "kept"
    for got in (travel(value), travel((value, 1))[0]):
        assert (type(got), got, got.note) == (Mine, value, "kept")


def test_the_standard_librarys_subclasses_keep_their_type():
    point, colour = namedtuple("Point", "x y"), enum.IntEnum("Colour", "RED")
    for value in [point(1, 2), colour.RED, Counter("aab"), OrderedDict(a=1), defaultdict(list)]:
        assert_same(travel(value), value)


@pytest.mark.parametrize("size", [3, codec.LARGE // 8 - 1, codec.LARGE // 8, 1 << 18])
def test_a_value_is_as_it_was_when_captured(size):
    array, items = np.ones(size), [1]
    captured = [capture(value) for value in (array, (array,), [array, items])]
    array[:], items[:] = 0, []
    ones = np.ones(size)
    assert_same([deliver(*each) for each in captured], [ones, (ones,), [ones, [1]]])


@pytest.mark.parametrize("make", [lambda: {"a": 1}, lambda: [1], lambda: np.ones(3)])
def test_readers_of_one_encoded_value_each_get_their_own_copy(make):
    encoded = codec.encode(value := make())[0]
    value[0] = codec.decode(encoded)[0] = codec.decode_all([codec.again(encoded)])[0][0] = 0
    assert_same(codec.decode(encoded), make())


@pytest.mark.parametrize("item", ["x" * 20_000, b"x" * 20_000, 1 << 160_000], ids=type)
def test_a_record_counts_for_what_it_holds(item):
    for record in [(item,), {"a": item}, {item: 1}, [item], ((item,),), (1, {"a": item})]:
        assert 20_000 <= codec.encode(record)[1] < 22_000


def test_a_slice_of_a_table_travels_as_its_rows():
    import pyarrow as pa

    n = 400_000
    flat = pa.table({"n": np.arange(n), "s": np.arange(n).astype(str)})
    nested = flat.append_column("l", pa.FixedSizeListArray.from_arrays(np.arange(2 * n), 2))
    views = flat.set_column(1, "s", pa.array([f"{k:020}" for k in range(n)], pa.string_view()))
    for whole in (flat, nested, views):
        for rows in (10, 100_000):
            part = whole.slice(7, rows)
            for value in (part, {"in": part}, part["s"], part.to_batches()[0]):
                for pickler in (None, from_host):
                    assert codec.encode(value, pickler)[1] < rows * 50 + 3000
                    assert travel(value, pickler) == value


@pytest.fixture(scope="module")
def pl():
    """polars, with the descriptors that it keeps from its first query on."""
    import polars
    import pyarrow  # noqa: F401 (which carries its tables once it has been imported)

    polars.select(n=polars.int_range(3)).lazy().collect()
    return polars


def test_a_large_polars_table_keeps_its_types_and_a_slice_leaves_the_rest_behind(pl):
    n = pl.int_range(300_000)
    whole = pl.select(
        n=n,
        text=pl.format("a text that is too long for a view, {}", n),
        kind=(n % 3).cast(str).cast(pl.Enum(["0", "1", "2"])),
        group=(n % 5).cast(str).cast(pl.Categorical),
        at=n.cast(pl.Datetime("ms", "Europe/Oslo")),
        pair=pl.struct(a=n, b=pl.concat_list(n, n)),
    )
    assert len(codec.encode(whole)[2]) > 1
    for part in (whole, whole[5:30_000], whole.gather_every(10), whole[:3]):
        got = travel(part)
        assert (got.schema, got.equals(part)) == (part.schema, True)
        assert codec.encode(part)[1] < 200 * len(part) + 5000


def test_references_within_a_value_survive():
    inner = [1]
    inner.append(inner)
    first, second = travel((inner, inner))
    assert first is second is first[1]


def test_a_large_array_is_not_copied_before_the_transport_takes_it():
    array = np.ones(1 << 16)
    for value in (array, {"in": array}):
        (buffer,) = codec.encode(value)[2]
        assert np.shares_memory(np.frombuffer(buffer), array)


@pytest.mark.parametrize("size", [1000, 100_000])
def test_a_value_counts_for_about_its_bytes(size):
    for value in (bytes(size), "x" * size, np.ones(size, "B"), [bytes(size)], (bytes(size), 1)):
        assert size <= codec.encode(value)[1] <= size + 500


def test_thousands_of_small_arrays_do_not_swell_the_frame():
    value = [np.full(200, n) for n in range(2000)]
    frame, buffers = capture(value)
    assert len(frame) < 2 << 20
    assert_same(deliver(frame, buffers), value)


def test_a_frozen_value_needs_no_buffers():
    key = ("long", b"x" * 2 * codec.LARGE)
    assert codec.decode(frames.unpack(frames.dumps(codec.freeze(key)))) == key


def test_a_value_that_cannot_be_pickled_is_named():
    with pytest.raises(GranulesError, match=r"cannot send this dict.*lock"):
        codec.encode({"guard": threading.Lock()})


def test_a_process_that_has_not_imported_numpy_can_decode_arrays():
    script = (
        "import sys; from granules.wire import codec; import marshal;"
        "assert 'numpy' not in sys.modules;"
        "scalar, array = codec.decode(marshal.loads(sys.stdin.buffer.read()));"
        "print(scalar.dtype, array.tolist())"
    )
    travel(np.ones(1))
    frame, _ = capture((np.float32(1), np.arange(3)))
    output = subprocess.check_output([sys.executable, "-c", script], input=frame)
    assert output.strip() == b"float32 [0, 1, 2]"


@pytest.mark.parametrize("rows", [4, 9000])
@pytest.mark.parametrize("dtype", ["f8", "M8[s]"])
def test_fortran_order_is_kept_in_a_slice_too(rows, dtype):
    whole = np.asfortranarray(np.arange(rows * 4).astype(dtype).reshape(rows, 4))
    for array in whole, whole[1:], np.ma.array(whole[1:]):
        for got in travel(array), travel(array, from_host), travel((array, 1))[0], *travel([array]):
            assert_same(got, array)
            assert got.flags.f_contiguous


class Measured(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)


@pytest.mark.parametrize("pickler", [None, from_host])
def test_a_subclass_of_an_array_keeps_its_attributes(pickler):
    array = np.arange(4.0).view(Measured)
    array.unit = "m"
    hard = np.ma.array([1, 2], mask=[1, 0], hard_mask=True, fill_value=7)
    got, masked = travel({"in": (array, hard)}, pickler)["in"]
    assert_same(got, array)
    assert (got.unit, masked.hardmask, masked.filled().tolist()) == ("m", True, [7, 2])


@pytest.mark.parametrize(
    "time",
    [
        datetime(2024, 10, 27, 2, 30, 1, 5, fold=1),
        datetime(1, 1, 1, tzinfo=UTC),
        datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=2))),
        datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
        date(2024, 2, 29),
        b"\x07\xe8\x02\x1d",
    ],
)
@pytest.mark.parametrize(
    "record",
    [
        lambda time: {"at": time, "n": 1, 3: time},
        lambda time: {"at": time, "list": []},
        lambda time: (1, time, "x"),
        lambda time: Window("key", time, time, (1, 2.5), False),
        lambda time: Window("key", time, time, [1], False),
    ],
)
def test_a_record_with_times_arrives_as_it_was_and_as_a_copy(record, time):
    encoded = frames.unpack(frames.dumps(codec.encode(record(time))[0]))
    first, second = codec.decode(encoded), codec.decode(encoded)
    assert repr(first) == repr(second) == repr(record(time))
    assert first is not second or type(first) is tuple
