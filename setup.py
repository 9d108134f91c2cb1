"""Ships the two start-up files, which setup.cfg cannot express. All other settings are in setup.cfg.

From Python 3.15 on, nnunet_ext.start takes the place of the import line in nnunet_ext.pth (PEP 829).
"""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPth(build_py):
    """Puts them at the top of site-packages, in a wheel and in an editable install."""

    def run(self) -> None:
        super().run()
        target = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(target)
        for name in ("nnunet_ext.pth", "nnunet_ext.start"):
            self.copy_file(name, str(Path(target, name)))


setup(cmdclass={"build_py": BuildWithPth})
