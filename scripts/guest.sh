# shellcheck shell=bash
# Debian's stock kernel in QEMU, for test-stock-kernel and test-systemd. They source this file from
# the top of the checkout.

kernel=$PWD/target/stock-kernel

# How long a test waits for a condition. The guest's CPUs are emulated, so a balancer that otherwise
# starts in a second can need minutes.
export MAGLEV_WAIT_SECONDS=300

# Unpacks the kernel's package into $kernel, unless that has been done.
fetch_kernel() (
  [ ! -d "$kernel" ] || exit 0
  download=$(mktemp -d)
  trap 'rm -rf "$download"' EXIT
  package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image-6\.1\./ { print $2; exit }')
  (cd "$download" && apt-get download -qq "${package:?apt knows no Linux 6.1}" && dpkg -x ./*.deb root)
  depmod -b "$download/root" "$(ls "$download/root/lib/modules")"
  mkdir -p target && mv "$download/root" "$kernel"
)

# boot FOLDER [QEMU OPTION...]
#
# Builds an initrd in FOLDER, boots it, and prints the console. Process 1 mounts this machine's
# files read-only on /host, and then runs the BusyBox script that this function reads from its
# standard input. The guest has no network device unless an option adds one.
boot() {
  local image=$1 version modules
  shift
  version=$(ls "$kernel/lib/modules")
  mkdir -p "$image"/root/{bin,host,lib,modules,proc,sbin}
  cp /bin/busybox "$image/root/bin"
  ln -s /bin/busybox "$image/root/sbin/modprobe"
  ln -s "/host$kernel/lib/modules" "$image/root/lib/modules"
  modules=$(modprobe -d "$kernel" -S "$version" -a --show-depends virtio_pci 9pnet_virtio 9p |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
  xargs cp -t "$image/root/modules" <<<"$modules"
  cat >"$image/root/init" <<INIT
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in $(xargs -n1 basename <<<"$modules" | xargs); do insmod /modules/\$module; done
mount -t proc proc /proc
mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 host /host
$(cat)
INIT
  chmod +x "$image/root/init"
  (cd "$image/root" && find . | cpio --quiet -o -H newc) >"$image/initrd"
  timeout --foreground 1500 qemu-system-x86_64 -nic none -m 2G -smp 2,maxcpus=4 -cpu max -no-reboot \
    -display none -serial stdio -kernel "$kernel/boot/vmlinuz-$version" -initrd "$image/initrd" \
    -append 'console=ttyS0 quiet panic=-1 mitigations=off' \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    "$@" </dev/null | sed -u 's/\r$//'
}
