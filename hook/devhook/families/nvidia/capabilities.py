"""The driver's files that each capability stands for. Which of them exist differs from driver to driver."""

# By library, the number that its SONAME ends in, or "" if that ends in the driver's version.
_COMPUTE = {
    "libcuda": "1",
    "libcudadebugger": "1",
    "libnvidia-allocator": "1",
    "libnvidia-compiler": "",
    "libnvidia-fatbinaryloader": "",
    "libnvidia-gpucomp": "",
    "libnvidia-nvvm": "4",
    "libnvidia-nvvm70": "4",
    "libnvidia-opencl": "1",
    "libnvidia-pkcs11": "",
    "libnvidia-pkcs11-openssl3": "",
    "libnvidia-ptxjitcompiler": "1",
    "libnvidia-tileiras": "1",
}
_GRAPHICS = {
    "libGLX_nvidia": "0",
    "libEGL_nvidia": "0",
    "libGLESv1_CM_nvidia": "1",
    "libGLESv2_nvidia": "2",
    **dict.fromkeys(("libnvidia-allocator", "libnvidia-fbc", "libnvidia-ifr", "libnvoptix"), "1"),
    **{f"libnvidia-egl-{platform}": "1" for platform in ("gbm", "wayland", "wayland2", "xcb", "xlib")},
    **{
        f"libnvidia-{part}": ""
        for part in (
            "cbl",
            "eglcore",
            "glcore",
            "glsi",
            "glvkspirv",
            "gpucomp",
            "rtcore",
            "tls",
            "vulkan-producer",
        )
    },
}
# The first of each is the one that the capability cannot do without.
LIBRARIES = {
    "compute": _COMPUTE,
    "utility": {"libnvidia-ml": "1", "libnvidia-cfg": "1", "libnvidia-nscq": "2"},
    "video": dict.fromkeys(
        ("libnvcuvid", "libnvidia-encode", "libnvidia-opticalflow", "libvdpau_nvidia"), "1"
    ),
    "graphics": _GRAPHICS,
    "ngx": {"libnvidia-ngx": "1"},
}
# The libraries of these others come with a capability.
BRINGS = {"video": "compute", "display": "graphics"}
# These can have versions of their own, and are then found by their SONAMEs.
OWN_VERSION = ("libnvidia-nvvm70", "libnvidia-egl-", "libnvidia-tileiras")
# The X server's module, and the windows of nvidia-settings.
NOT_FOR_CONTAINERS = ("libglxserver_nvidia", "libnvidia-gtk2", "libnvidia-gtk3", "libnvidia-wayland-client")
# Names that programs ask for, and that ldconfig would not make.
ALIASES = {
    "libcuda": "libcuda.so",
    "libGLX_nvidia": "libGLX_indirect.so.0",
    "libnvidia-opticalflow": "libnvidia-opticalflow.so",
    "libnvidia-vulkan-producer": "libnvidia-vulkan-producer.so",
}
PROGRAMS = {
    "compute": ("nvidia-cuda-mps-control", "nvidia-cuda-mps-server", "nvidia-imex", "nvidia-imex-ctl"),
    "utility": ("nvidia-smi", "nvidia-debugdump", "nvidia-persistenced", "nv-fabricmanager"),
}
SOCKETS = ("nvidia-persistenced/socket", "nvidia-fabricmanager/socket")
MPS_DIRECTORY = "/tmp/nvidia-mps"
# By library, the name of the file that tells EGL of that platform.
EGL_PLATFORMS = {
    "libnvidia-egl-wayland2": "09_nvidia_wayland2",
    "libnvidia-egl-wayland": "10_nvidia_wayland",
    "libnvidia-egl-gbm": "15_nvidia_gbm",
    "libnvidia-egl-xcb": "20_nvidia_xcb",
    "libnvidia-egl-xlib": "20_nvidia_xlib",
}
