#!/bin/sh
# Runs devhook unless neither the caller nor the image asks for a device, and no mount gives one.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
if [ -z "${MELLANOX_VISIBLE_DEVICES-}${RDMA_VISIBLE_DEVICES-}${NVIDIA_VISIBLE_DEVICES-}${VFIO_VISIBLE_DEVICES-}" ]; then
    set -- -e _VISIBLE_DEVICES -e /dev/infiniband -e /dev/nvidia -e /dev/vfio
    for fstab in "${ENROOT_MOUNTS-}" "${ENROOT_MOUNTS:+$ENROOT_MOUNTS~}"; do
        [ ! -s "$fstab" ] || set -- "$@" "$fstab"
    done
    # In one list, because where sh is bash, an exported SHELLOPTS brings enroot's `set -e`.
    LC_ALL=C grep -qsF "$@" "${ENROOT_ENVIRON-}" || [ $? -ne 1 ] || exit 0
fi

# These are the job's, and must not choose the hook's libraries.
unset LD_LIBRARY_PATH LD_PRELOAD LD_AUDIT PYTHONHOME PYTHONPATH
unset _PYI_ARCHIVE_FILE _PYI_APPLICATION_HOME_DIR _PYI_PARENT_PROCESS_LEVEL
exec /usr/lib/devhook/devhook enroot
