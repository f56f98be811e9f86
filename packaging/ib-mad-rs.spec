# SPDX-License-Identifier: GPL-2.0
# "make rpm" builds this, and fills in the version.

%global debug_package %{nil}
# Debian's rpm has no macros for systemd.
%{!?_unitdir:%global _unitdir /usr/lib/systemd/system}
# The sources are shipped as they are: Cargo checks the vendored crates' files.
%global __brp_mangle_shebangs_exclude_from ^%{_usrsrc}/.*$
%global __requires_exclude_from ^%{_usrsrc}/.*$

Name:           ib-mad-rs
Version:        #MODULE_VERSION#
Release:        1%{?dist}
Summary:        InfiniBand MAD layer in Rust
License:        GPL-2.0-only
Source0:        %{name}-%{version}.tar.gz
ExclusiveArch:  x86_64 aarch64

BuildRequires:  cargo
BuildRequires:  gcc
BuildRequires:  rust >= 1.85
BuildRequires:  systemd-rpm-macros

%description
The management datagram (MAD) layer of Linux's InfiniBand stack, in Rust.

%package dkms
Summary:        InfiniBand MAD layer in Rust (DKMS)
License:        GPL-2.0-only AND (BSD-2-Clause OR Apache-2.0 OR MIT) AND (MIT OR Apache-2.0) AND Unicode-3.0
BuildArch:      noarch
Provides:       %{name}-kmod = %{version}-%{release}
Requires:       bc binutils bison cargo dwarves flex gcc make openssl python3 xz
Requires:       /usr/bin/bindgen
Requires:       dkms >= 3.0.11
Requires:       ethtool iproute iproute-tc jq util-linux
Requires:       kmod >= 31
Requires:       rust >= 1.85
Requires:       rust-src
Requires(preun): dkms
Requires(posttrans): dkms
Recommends:     madctl

%description dkms
Builds the RDMA core, with its management datagram layer in Rust, for each
Linux 6.12, 7.2 or 7.3 kernel whose headers and source are installed. Stock
drivers, OpenSM and the diagnostics run on it unchanged. The stock modules stay
in place, and ib-mad-stack switches between the two sets.

%package devel
Summary:        InfiniBand MAD layer in Rust (development files)
BuildArch:      noarch
Requires:       %{name}-dkms = %{version}-%{release}

%description devel
What a kernel module or a program needs to build on ib-mad-rs: the C headers,
the Rust crates, a Makefile to include, and samples.

%package -n madctl
Summary:        Inspect and capture InfiniBand management datagrams

%description -n madctl
Shows what the MAD layer of ib-mad-rs is doing, and captures its packets.

%prep
%autosetup

%build
# DKMS builds the modules on the target.
packaging/install-madctl staged

%install
packaging/place-files %{buildroot} %{_prefix} --dkms %{version}
packaging/place-dev-files %{buildroot} %{version}
find %{buildroot} -name vendor -prune -o -type f -perm -u+x -exec sed -i '1s,^#!/usr/bin/env bash,#!/usr/bin/bash,' {} +
cp -a staged/. %{buildroot}%{_prefix}/
mv %{buildroot}%{_datadir}/zsh/vendor-completions %{buildroot}%{_datadir}/zsh/site-functions
rm -r %{buildroot}%{_datadir}/initramfs-tools %{buildroot}%{_sysconfdir}/kernel/header_postinst.d
if [ %{_sbindir} != %{_prefix}/sbin ]; then
    mv %{buildroot}%{_prefix}/sbin/ib-mad-stack %{buildroot}%{_sbindir}/
fi

%preun dkms
dkms remove -m %{name} -v %{version} --all || :

# This runs after the old package's removal, so an upgrade builds the modules again even if only the release differs.
%posttrans dkms
dkms add -m %{name} -v %{version} || :
%{_libexecdir}/%{name}/dkms-hook update || :

%postun dkms
if [ "$1" = 0 ] && [ -d %{_localstatedir}/cache/%{name} ]; then
    find %{_localstatedir}/cache/%{name} -delete
fi

%post -n madctl
%{?systemd_post:%systemd_post madctl-metrics.service madctl-metrics.timer}

%preun -n madctl
%{?systemd_preun:%systemd_preun madctl-metrics.service madctl-metrics.timer}

%files dkms
%license COPYING
%doc Documentation/install.md
%{_usrsrc}/%{name}-%{version}/
%{_libexecdir}/%{name}/
%{_sbindir}/ib-mad-stack
%{_mandir}/man8/ib-mad-stack.8*
%{_prefix}/lib/dracut/modules.d/91%{name}/
%{_prefix}/lib/kernel/install.d/39-%{name}.install
%{_prefix}/lib/modprobe.d/zz-%{name}.conf
%{_sysconfdir}/kernel/postinst.d/00-%{name}
%ghost %attr(644,root,root) %config(missingok,noreplace) %{_sysconfdir}/depmod.d/%{name}.conf

%files devel
%license COPYING
%doc Documentation/developers/*.md
%dir %{_includedir}/rdma
%{_includedir}/rdma/*.h
%{_datadir}/%{name}/

%files -n madctl
%license COPYING
%{_bindir}/madctl
%{_mandir}/man8/madctl.8*
%{_datadir}/bash-completion/completions/madctl
%{_datadir}/fish/vendor_completions.d/madctl.fish
%{_datadir}/zsh/site-functions/_madctl
%{_datadir}/madctl/
%{_unitdir}/madctl-metrics.service
%{_unitdir}/madctl-metrics.timer

%changelog
* Tue Dec 29 2026 Ibmadrs maintainers <maintainers@users.noreply.ibmadrs.example> - 0.2.0-1
- First package.
