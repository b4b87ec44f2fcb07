"""A suite's columns `count` and `fields`, and how its rows become named products."""

from dataclasses import fields

import pytest

from gemmgen.cli.measure import bench
from gemmgen.cli.problems import Request
from gemmgen.errors import UsageError
from gemmgen.measure.products import list_products
from gemmgen.measure.suites import read_suite


@pytest.fixture
def read(tmp_path):
    def read(text, **settings):
        (path := tmp_path / "suite.csv").write_text(text)
        return list_products(read_suite(str(path)), settings)

    return read


def test_rows_that_differ_in_their_tokens_are_one_product(read):
    forward, gradient = read(
        "m,n,k,a,b,count\n64,8,16,row,col,2\n8,16,64,col,row,\n1,8,16,,,5\n8,16,32,col,row,\n64,8,16,,,1\n"
    )
    assert list(forward.counts.items()) == [((1, 8, 16), 5), ((64, 8, 16), 3)]
    assert (gradient.axis, [*gradient.counts]) == (2, [(8, 16, 32), (8, 16, 64)])
    assert forward.name == "bf16_n8_k16" and gradient.name.startswith("bf16_m8_n16_")


def test_names_are_distinct_identifiers_that_other_rows_do_not_change(read):
    header, relu = "name,m,n,k,epilogue\n", ",1,8,8,relu\n"
    rows = f",1,8,8,\n{relu}../up,1,16,8,\nUP,1,32,8,\n,1,64,8,\nq k,2,64,8,\n"
    plain, fused, first, second, named = (product.name for product in read(header + rows))
    assert (plain, named, fused) == ("bf16_n8_k8", "q_k", read(header + relu)[0].name)
    assert (first[:3], second[:3]) == ("up_", "UP_") and first[3:] != second[3:]


def test_fields_win_over_columns_and_settings_over_both(read):
    text = 'm,n,k,dtype,fields\n1,8,8,bf16,"Dtype: fp16, num_stages: 3, raster: 2"\n'
    schedule = read(text, raster="4")[0].schedule
    assert (schedule.dtype.a, schedule.stages, schedule.raster) == ("fp16", 3, 4)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ("0,", "count: "),
        ("1,{stagse: 3}", "fields: stagse: unknown field"),
        ("1,stages=3", "fields: needs pairs"),
        ("1,{stages: 3", "fields: is not valid YAML"),
        ('1,"{stages: 3, stages: 4}"', "fields: stages: is given twice"),
        ("1,{dtype.bias: fp32}", "fields: dtype.bias: names no array"),
    ],
)
def test_a_bad_cell_is_an_error_with_its_line(read, cells, cause):
    with pytest.raises(UsageError, match=f"suite.csv:2: {cause}"):
        read(f"m,n,k,count,fields\n1,8,8,{cells}\n")


def test_a_row_that_sums_the_counts_is_no_product(read):
    with pytest.warns(UserWarning, match=":4: ignoring the row 'Total'"):
        (product,) = read("name,count,m,n,k\n,3,1,8,8\n,4,2,8,8\nTotal,7,,,\n")
    assert [*product.counts.values()] == [3, 4]


def test_set_overrules_a_rows_field_in_any_spelling(tmp_path):
    (path := tmp_path / "suite.csv").write_text('m,n,k,groups,fields\n8,8,8,2,"stages: 3, grouped: k"\n')
    arguments = ["--suite", str(path), "--set", "num_stages=4", "--groups", "5"]
    options = bench.make_context("bench", arguments).params
    (case,) = Request(**{field.name: options[field.name] for field in fields(Request)}).read_cases()
    assert (case.fields, case.groups) == ({"grouped": "k"}, 5)
