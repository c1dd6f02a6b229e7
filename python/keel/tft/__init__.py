"""MindIO TFT's interface over Keel's recovery. The application keeps and moves its own state."""

import sys

from keel.tft import controller_ttp, framework_ttp, utils
from keel.tft.controller_ttp import *  # noqa: F403
from keel.tft.framework_ttp import *  # noqa: F403
from keel.tft.utils import *  # noqa: F403

__all__ = ["controller_ttp", "framework_ttp", "install", "utils"]
__all__ += sorted({*controller_ttp.__all__, *framework_ttp.__all__, *utils.__all__})


def install() -> None:
    """Have `import mindio_ttp` give this package from now on, whether or not the real one is installed."""
    this = sys.modules[__name__]
    if hasattr(sys.modules.get("mindio_ttp"), "framework_ttp") and sys.modules["mindio_ttp"] is not this:
        raise ImportError("the real mindio_ttp is imported already: call keel.tft.install() first")
    sys.modules["mindio_ttp"] = this
    for name, module in {
        "framework_ttp": framework_ttp,
        "framework_ttp.ttp_decorator": framework_ttp,
        "controller_ttp": controller_ttp,
        "utils": utils,
    }.items():
        sys.modules[f"mindio_ttp.{name}"] = module
    vars(framework_ttp)["ttp_decorator"] = framework_ttp
