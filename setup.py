"""Compiles the ops against the TensorFlow that the package will run with."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("dynamic_embedding/native")
FLAGS = [
    *("-O3", "-g0", "-DNDEBUG", "-fvisibility-inlines-hidden", "-fno-semantic-interposition"),
    # Row loops vectorise only when they need not set errno or trap.
    *("-fno-math-errno", "-fno-trapping-math"),
    # With no fused multiply-add, every CPU computes the same rows.
    "-ffp-contract=off",
]
ASK_TENSORFLOW = """
import json, tensorflow as tf
print(json.dumps([tf.__version__, tf.sysconfig.get_compile_flags(), tf.sysconfig.get_link_flags()]))
"""


def find_tensorflow() -> tuple[str, list[str], list[str]]:
    """Returns TensorFlow's version and its flags for the compiler and the linker."""
    # pip hides the target environment from an isolated build through these variables. Its
    # TensorFlow is the one to match; the build's own serves when it has none yet.
    target = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for env in (target, os.environ):
        asked = subprocess.run(
            [sys.executable, "-c", ASK_TENSORFLOW], env=env, capture_output=True, text=True
        )
        if asked.returncode == 0:
            return tuple(json.loads(asked.stdout.splitlines()[-1]))
    raise RuntimeError(f"Building needs TensorFlow, which did not import:\n{asked.stderr}")


class BuildOps(build_ext):
    """Builds a TensorFlow op library, named for the version it can be loaded into."""

    tensorflow: tuple[str, list[str], list[str]] | None = None

    def _tensorflow(self) -> tuple[str, list[str], list[str]]:
        BuildOps.tensorflow = BuildOps.tensorflow or find_tensorflow()
        return BuildOps.tensorflow

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + f"-tf{self._tensorflow()[0]}.so"

    def build_extension(self, ext: Extension) -> None:
        version, compile_flags, link_flags = self._tensorflow()
        # TensorFlow's headers are not ours to warn about.
        flags = [f"-isystem{f[2:]}" if f.startswith("-I") else f for f in compile_flags] + FLAGS
        folder = os.path.join(self.build_temp, version)
        headers_changed = max(map(os.path.getmtime, [*ext.depends, __file__]))

        def compile_one(source: str) -> str:
            (made,) = self.compiler.object_filenames([source], output_dir=folder)
            changed = max(headers_changed, os.path.getmtime(source))
            if self.force or not os.path.exists(made) or os.path.getmtime(made) < changed:
                self.compiler.compile([source], output_dir=folder, extra_postargs=flags)
            return made

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, ext.sources))
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(ext.name), extra_postargs=link_flags, target_lang="c++"
        )


setup(
    cmdclass={"build_ext": BuildOps},
    ext_modules=[
        Extension(
            "dynamic_embedding.native.ops",
            sources=sorted(map(str, NATIVE.glob("*/*.cc")), reverse=True),
            depends=sorted(map(str, NATIVE.glob("*/*.h"))),
        )
    ],
)
