"""Sample data runs one way: a file imports only from those before it."""

from tests.test_imports import parts

READ = ["arrays", "batches", "specs", "torch_readers", "readers", "files"]
BIND = ["binding", "trial", "layout", "likely_inputs", "synthetic"]
ORDER = ["__init__", *READ, *BIND, "samples", "labels", "split"]


def test_no_file_imports_from_a_later_step():
    imports = parts("nnexport.loading.data")
    assert set(imports) == set(ORDER)
    for index, name in enumerate(ORDER):
        assert imports[name] <= set(ORDER[:index]), name
