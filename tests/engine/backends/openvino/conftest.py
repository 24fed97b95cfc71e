import pytest

from tokenpace.engine.backends.openvino.kernel import build


@pytest.fixture(scope="session")
def library(kernel_build):
    """The kernel as this machine built it. Where the machine can build it, a failure to do so fails the test."""
    if not (build.sys.platform == "linux" and build.instruction_set() and build.find_compiler()):
        pytest.skip(kernel_build.why_not)
    assert kernel_build.checksum, kernel_build.why_not
    return build.build_folder() / build.LIBRARY


@pytest.fixture(scope="session")
def kernel_name(library, kernel_build):
    if len(kernel_build.bits) < 2:
        pytest.skip("OpenVINO's own products are faster on this processor")
    return kernel_build.name
