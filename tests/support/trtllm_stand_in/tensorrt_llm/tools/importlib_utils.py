import runpy


def import_custom_module_from_dir(path):
    runpy.run_path(str(path / "__init__.py"))
