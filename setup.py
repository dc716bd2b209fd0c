"""Hands the C extension to setuptools. Everything else is in pyproject.toml."""

import runpy

from setuptools import setup

native = runpy.run_path("native/build.py")
native["require_supported_python"]()
setup(
    ext_modules=[native["EXTENSION"]],
    cmdclass={"build_ext": native["BuildNative"]},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
