"""Structs and enums, as Python reads them from their declarations."""

import pytest

from opdeck.lowering.common.declarations import Enum, Struct

SOURCE = """
// struct Box { index_t in_a_comment; };
struct Boxes { index_t count; };
enum Side : index_t { LEFT, /* MIDDLE, */ RIGHT };
struct Span { long long first, last; };
template <int Rank> struct Box {
    index_t image;  // Of the batch; from 0.
    double scale,
        offsets[2];
    Span spans[Rank];

    __device__ index_t size() const { index_t total = 0; return total; }
};
"""
FIELDS = {"spans": ((1, 2),), "offsets": (0.5, 0.25), "scale": 3, "image": 7}


@pytest.fixture
def header(tmp_path):
    path = tmp_path / "boxes.cuh"
    path.write_text(SOURCE)
    return str(path)


def test_fields_come_in_their_declared_order(header):
    box = Struct(header, "Box")(**FIELDS)
    assert box._fields == ("image", "scale", "offsets", "spans")
    assert box == (7, 3, (0.5, 0.25), ((1, 2),))


def test_an_int_for_a_double_becomes_a_float(header):
    assert type(Struct(header, "Box")(**FIELDS).scale) is float


@pytest.mark.parametrize("field", ["image", "scale"])
def test_a_missing_field_is_named(header, field):
    with pytest.raises(TypeError, match=rf"struct Box of .*boxes\.cuh needs {field}$"):
        Struct(header, "Box")(**{name: FIELDS[name] for name in FIELDS.keys() - {field}})


def test_an_unknown_field_is_named(header):
    with pytest.raises(TypeError, match=r"struct Box of .* has no total$"):
        Struct(header, "Box")(**FIELDS, total=0)


def test_a_file_is_not_read_until_its_struct_is_filled(header):
    absent = Struct(header, "Absent")
    with pytest.raises(LookupError, match="declares no struct Absent"):
        absent()


def test_an_enum_counts_from_zero(header):
    sides = Enum(header, "Side")
    assert (sides["RIGHT"], sides["LEFT"]) == (1, 0)
    with pytest.raises(KeyError, match="has no MIDDLE"):
        sides["MIDDLE"]


@pytest.mark.usefixtures("emulator", "catalogues")
def test_a_kernel_reads_what_was_filled_by_name(header, launch):
    span = Struct(header, "Span")(last=20, first=10)
    box = Struct(header, "Box")(**FIELDS | {"spans": (span,)})
    source = f"""{SOURCE}
    __global__ void k(float* y, Box<1> box) {{
        y[0] = box.image, y[1] = box.scale, y[2] = box.offsets[1], y[3] = box.spans[0].last;
    }}"""
    _, y = launch(source, lambda x, y: (y, box), threads=1, size=4)
    assert y.tolist() == [7, 3, 0.25, 20]
