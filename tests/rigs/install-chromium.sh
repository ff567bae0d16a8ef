#!/bin/bash
# Unpacks Debian's headless Chromium, and the libraries that this machine lacks, under DIR. It needs no root.
set -euo pipefail
[ $# = 1 ] || { echo "usage: $0 DIR" >&2; exit 2; }
mkdir -p "$1" && cd "$1"
exec 9>install.lock
flock 9
[ ! -x chromium ] || exit 0

mkdir -p apt/lists/partial apt/cache/archives/partial
apt=(apt-get -qq -o "Dir::State::Lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt/cache"
  -o Debug::NoLocking=1 -o APT::Sandbox::User=root)
"${apt[@]}" update
"${apt[@]}" install -y --download-only --reinstall --no-install-recommends \
  chromium-headless-shell chromium-common fonts-inter-variable
for package in apt/cache/archives/*.deb; do dpkg-deb -x "$package" deb; done
rm -rf apt

# A machine with no desktop may have no font, and then no text has a size.
cat >fonts.conf <<'FONTS'
<fontconfig>
  <dir prefix="relative">deb/usr/share/fonts</dir>
  <dir>/usr/share/fonts</dir>
  <cachedir prefix="xdg">fontconfig</cachedir>
  <alias><family>monospace</family><prefer><family>DejaVu Sans Mono</family></prefer></alias>
</fontconfig>
FONTS
cat >chromium <<'WRAPPER'
#!/bin/sh
here=$(dirname "$0")
for folder in "$here"/deb/lib/*-linux-* "$here"/deb/usr/lib/*-linux-* "$here"/deb/usr/lib/*-linux-*/pulseaudio; do
  LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
done
export LD_LIBRARY_PATH FONTCONFIG_FILE="$here/fonts.conf"
exec "$here/deb/usr/lib/chromium/chromium-headless-shell" "$@"
WRAPPER
chmod +x chromium
