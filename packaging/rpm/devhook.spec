# The bundle is already built and stripped, and its executable has an archive that rpm's tools would cut off.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
# RHEL 8's rpm reads this payload.
%global _binary_payload w3.xzdio

Name:           devhook
Version:        %{devhook_version}
Release:        1
Summary:        Container hook for RDMA adapters, GPUs and vGPUs
License:        Apache-2.0
Group:          System/Management
Packager:       %{devhook_packager}

# The bundle's libraries are private: they must neither be offered to other packages nor required of them.
AutoReqProv:    no
Requires:       glibc >= %{devhook_glibc}
Requires:       grep
Recommends:     libudev.so.1()(64bit)

%description
devhook gives a podman, enroot or Apptainer container the devices that its
variables ask for, with their nodes, mounts and cgroup rules. It refuses to
start a container that would get only some of them.

%prep

%build

%install
%{devhook_source}/packaging/stage %{buildroot}
install -Dm644 -t %{buildroot}/usr/share/doc/devhook %{devhook_source}/CHANGELOG.md
install -Dm644 -t %{buildroot}/usr/share/licenses/devhook %{devhook_source}/LICENSE %{devhook_bundle}/LICENSES

%posttrans
/usr/libexec/devhook/rewire || :

%transfiletriggerin -- /usr/bin/podman /usr/bin/crun /usr/bin/runc
/usr/libexec/devhook/rewire || :

%preun
if [ "$1" = 0 ]; then
    /usr/libexec/devhook/unwire
fi

%files
%license /usr/share/licenses/devhook
%doc /usr/share/doc/devhook
%dir /etc/devhook
/etc/enroot/hooks.d/99-devhook.sh
/usr/bin/devhook
/usr/bin/devhook-runtime
/usr/lib/devhook
/usr/lib/systemd/system/devhook-monitor.service
/usr/lib/systemd/system/multi-user.target.wants/devhook-monitor.service
/usr/lib/tmpfiles.d/devhook.conf
/usr/libexec/devhook
/usr/share/bash-completion/completions/devhook
/usr/share/containers/oci/hooks.d/zz-devhook.json
/usr/share/devhook
%doc /usr/share/man/man1/devhook*.1.gz

%changelog
* %{devhook_date} %{devhook_packager} - %{devhook_version}-1
- Version %{devhook_version}.
