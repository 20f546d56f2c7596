import importlib
import sys

import pytest

from helpers.ranks import Pool


def import_the_package():
    import abreast.integrations  # noqa: F401

    assert not {"transformers", "accelerate", "lightning"} & sys.modules.keys()
    for extra, library in (("transformers", "accelerate"), ("lightning", "lightning")):
        sys.modules[library] = None  # This is how Python marks a module that must not be found.
        with pytest.raises(ModuleNotFoundError, match=rf"needs {library}.*pip install 'abreast\[{extra}\]'"):
            importlib.import_module(f"abreast.integrations.{extra}")


def test_no_library_is_imported_until_it_is_used_and_a_missing_one_names_its_extra():
    pool = Pool(0)
    try:
        pool.run(__file__, "import_the_package", {})
    finally:
        pool.close()
