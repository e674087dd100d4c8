#!/bin/sh
# Runs devhook unless neither the caller, the image nor the policy asks for a device, and no mount gives one.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
if [ -z "${MELLANOX_VISIBLE_DEVICES-}${RDMA_VISIBLE_DEVICES-}${NVIDIA_VISIBLE_DEVICES-}${VFIO_VISIBLE_DEVICES-}${AMD_VISIBLE_DEVICES-}${CXI_VISIBLE_DEVICES-}${CUDA_VISIBLE_DEVICES-}${HIP_VISIBLE_DEVICES-}${ROCR_VISIBLE_DEVICES-}${HSA_OVERRIDE_GFX_VERSION-}${UCX_NET_DEVICES-}${FI_PROVIDER-}${DEVHOOK_TEST-}" ]; then
    signs='_VISIBLE_DEVICES|HSA_OVERRIDE_GFX_VERSION|UCX_NET_DEVICES|FI_PROVIDER|DEVHOOK_TEST|/dev/infiniband|/dev/nvidia|/dev/vfio|/dev/kfd|/dev/cxi'
    set -- "${ENROOT_ENVIRON-}"
    for file in "${ENROOT_MOUNTS-}" "${ENROOT_MOUNTS:+$ENROOT_MOUNTS~}" /etc/devhook/policy.toml /etc/devhook/policy.d/*.toml; do
        [ ! -s "$file" ] || set -- "$@" "$file"
    done
    # Comments do not count. A file that cannot be read counts as doubt.
    # In one list, because where sh is bash, an exported SHELLOPTS brings enroot's `set -e`.
    LC_ALL=C grep -aqsE "^([^#].*)?($signs)" -- "$@" || [ $? -ne 1 ] || exit 0
fi

# These are the job's, and must not choose the hook's libraries.
unset LD_LIBRARY_PATH LD_PRELOAD LD_AUDIT PYTHONHOME PYTHONPATH
unset _PYI_ARCHIVE_FILE _PYI_APPLICATION_HOME_DIR _PYI_PARENT_PROCESS_LEVEL
exec /usr/lib/devhook/devhook enroot
