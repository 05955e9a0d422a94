"""A plugin author's mistakes, which are told early; and the kit's helpers for plugins."""

import json

import numpy as np
import pytest

import opdeck
from opdeck import registry
from opdeck.cli import main
from opdeck.testing import check, conformance_tests

pytestmark = pytest.mark.usefixtures("catalogues")


def declare(api=4):
    def samples(rng):
        return [{"x": rng.random(5)}, {"x": rng.random(3), "negate": True}]

    @opdeck.op(outputs=lambda x: x, samples=samples, api=api)
    def signed(x, *, negate=False):
        return -x if negate else x

    @signed.backward(wrt="x")
    def signed_backward(dy, x, *, negate):
        return -dy if negate else dy

    return signed


def backend_with(kernel, name="signed", api=4):
    backend = opdeck.Backend("mine", device="cpu", api=api)
    backend.kernel(name)(kernel)
    return backend


def right(x, *, out, negate):
    np.multiply(x, -1 if negate else 1, out=out)


def forgetful(x, *, out):
    np.copyto(out, x)


@pytest.mark.parametrize("value", ["no", None, 2, 1.0, [True]])
def test_an_option_whose_default_is_a_bool_takes_nothing_else(value):
    op = declare()
    for call in (op, op.vjp):
        with pytest.raises(TypeError, match=r"^signed: negate is .*, but must be True or False"):
            call([1.0], negate=value)


def test_a_kernel_gets_such_an_option_as_a_bool():
    op, seen = declare(), []
    backend_with(lambda x, *, out, negate: seen.append(negate))
    for value in (0, 1, np.True_):
        op([1.0], negate=value)
    assert list(map(repr, seen)) == ["False", "True", "True"]


@pytest.mark.parametrize("api", [1, 2, 3])
def test_an_older_op_still_takes_anything_for_it(api):
    assert declare(api)([1.0], negate="no") == [-1]


@pytest.mark.parametrize("name", ["signed", "elu", "opdeck.gelu"])
def test_a_kernel_that_lacks_an_option_is_refused_as_it_is_registered(name):
    declare()
    with pytest.raises(TypeError, match=r"lacks \w+: write it as forgetful\(x, \*, out, \w+\)"):
        backend_with(lambda x, *, out, **options: None, name).kernel(name)(forgetful)


@pytest.mark.parametrize("api", [1, 3, 4])
def test_it_is_told_later_if_the_op_comes_later_or_the_back_end_is_older(api, capsys):
    if api < 4:
        declare(api)
    backend_with(forgetful, api=api)
    op = declare(api)
    with pytest.raises(TypeError, match="mine's kernel for signed lacks negate"):
        op([1.0])
    for command in (["doctor"], ["check", "signed"]):
        assert main(command) == 1
        assert "mine's kernel for signed lacks negate" in capsys.readouterr().out


@pytest.mark.parametrize("written", ["grid_sampel", "grid_sample", "opdeck.grid_sampel"])
def test_a_kernel_with_no_op_is_reported_but_is_no_fault(written, capsys):
    backend = backend_with(right, written, api=1)
    for command in (["doctor"], ["check", "relu"], ["check", "relu", "--json"]):
        assert main(command) == 0
        printed = capsys.readouterr().out.replace('\\"', '"')
        assert f"mine has a kernel for '{written}', which is no op" in printed
        assert 'write "opdeck.grid_sample"' in printed
    assert main(["check", "--backend", "mine"]) == 1
    assert written in capsys.readouterr().out
    with pytest.raises(opdeck.DispatchError, match=f"has a kernel for '{written}'"):
        check("grid_sample", backend)


@pytest.mark.parametrize("flags", [[], ["--backend", "mine"]])
def test_check_does_not_say_ok_of_a_back_end_with_no_backward_kernel(flags, capsys):
    declare()
    backend = backend_with(right)
    assert main(["check", "signed", *flags]) == 0
    line = capsys.readouterr().out.splitlines()[0]
    assert line.startswith("part  signed on mine")
    assert line.endswith("no kernel for signed_backward")

    backend.kernel("signed_backward")(lambda dy, x, **rest: right(dy, **rest))
    assert main(["check", "signed", "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["results"][0]["forward_only"] is False


def wrong_when_long(x, *rest, out, negate):
    right(x + (x.size > 9), out=out, negate=negate)


@pytest.mark.parametrize("name", ["signed", "signed_backward"])
@pytest.mark.parametrize("samples", [[{"x": np.ones(10)}], lambda rng: [{"x": rng.random(10)}]])
def test_check_takes_a_back_end_and_more_samples(name, samples):
    op, backend = declare(), backend_with(right)
    backend.kernel(name)(wrong_when_long)
    assert check(op, backend).backend == "mine"
    with pytest.raises(opdeck.MismatchError, match=f"(?s)^{name} on mine.*in sample 2"):
        check(op, backend, samples=samples)


def outcomes(test):
    found = {}
    for case in test.pytestmark[0].args[1]:
        try:
            test(*case.values)
            found[case.id] = "passed"
        except pytest.skip.Exception:
            found[case.id] = "skipped"
        except opdeck.MismatchError:
            found[case.id] = "failed"
    return found


@pytest.mark.parametrize("name", ["signed", "signed_backward"])
def test_each_back_end_and_sample_gets_its_own_test(name):
    def picky(x, *, out, negate):
        if negate:
            raise opdeck.Decline("no")
        (wrong_when_long if name == "signed" else right)(x, out=out, negate=negate)

    declare()
    backend_with(wrong_when_long, "signed_backward").kernel("signed")(picky)
    assert outcomes(conformance_tests("signed", samples=[{"x": np.ones(10)}])) == {
        "reference-gradient": "passed",
        "mine-sample0": "passed",
        "mine-sample1": "skipped",
        "mine-sample2": "failed",
        "mine-sample3": "passed",
    }


def test_declining_every_sample_fails():
    def unwilling(x, *, out, negate):
        raise opdeck.Decline("no")

    declare()
    backend = backend_with(unwilling)
    with pytest.raises(opdeck.DispatchError, match="declined every sample"):
        conformance_tests("signed")(backend, 0)


def test_an_op_whose_own_back_end_does_not_load_does_not_pass_on_its_reference(install, capsys):
    source = """
    @opdeck.op(outputs=lambda x: x, samples=lambda rng: [{"x": rng.random(3)}])
    def same(x):
        return x
    """
    install("halved", source, ops=["same"], backends=["missing"])
    assert main(["check", "same"]) == 1
    assert "the back end missing from halved 1.0 cannot be loaded" in capsys.readouterr().out
    with pytest.raises(opdeck.PluginError, match="back end missing"):
        conformance_tests("same")


@pytest.mark.parametrize(("api", "status"), [(3, 0), (4, 1)])
def test_nor_does_one_whose_own_kernel_is_misspelt(api, status):
    declare(api)
    backend_with(right, "singed", api)
    assert main(["check", "signed"]) == status


def test_an_option_written_as_an_array_is_refused():
    with pytest.raises(TypeError, match="mean would be an array: put \\* before the options"):
        opdeck.op(outputs=lambda x: x, api=4)(lambda x, mean=False: x)


@pytest.mark.parametrize("api", [1, 4])
def test_a_kernel_can_take_an_option_that_the_check_adds(api):
    @opdeck.op(outputs=lambda x: x, check=lambda x: {"count": x.size}, api=api)
    def counted(x):
        return x

    backend_with(lambda x, *, out, count: out.fill(count), "counted", api)
    assert counted([0.0, 0.0]).tolist() == [2, 2]


def test_a_wrong_gradient_fails_its_own_test():
    op = declare()

    @op.backward(wrt="x")
    def signed_backward(dy, x, *, negate):
        return dy

    found = outcomes(conformance_tests(registry.get("signed")))
    assert (found["reference-gradient"], found["reference-sample0"]) == ("failed", "passed")
