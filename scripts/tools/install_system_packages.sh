#!/usr/bin/env bash
# Install what the tests need and pip can't bring: a browser for `teach`, and on Linux the libraries that
# opencv-python, which `trackers` requires, links to.
set -euo pipefail

has_browser() {
    for name in chromium-headless-shell chromium chromium-browser google-chrome; do
        command -v "$name" >/dev/null && return
    done
    [ -d "/Applications/Google Chrome.app" ]
}

missing=()
has_browser || missing+=(chromium)
if [ "$(uname)" = Linux ]; then
    libraries=$(PATH="$PATH:/sbin:/usr/sbin" ldconfig -p || true)
    [[ $libraries == *libGL.so.1* ]] || missing+=(libgl1)
    [[ $libraries == *libgthread-2.0.so.0* ]] || missing+=(libglib2.0-0)
fi
[ ${#missing[@]} -eq 0 ] && exit

if command -v apt-get >/dev/null && [ "$(id -u)" -eq 0 ]; then
    echo "Installing for the tests: ${missing[*]}"
    apt-get update -qq
    # Debian's headless build is smaller, and runs the tests in half the time.
    if apt-cache show chromium-headless-shell >/dev/null 2>&1; then
        missing=("${missing[@]/chromium/chromium-headless-shell}")
    fi
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
    exit
fi

cat >&2 <<EOF
The tests need system packages that are not installed: ${missing[*]}
On Debian or Ubuntu:  sudo apt-get install ${missing[*]}
Elsewhere, install Chromium or Google Chrome, and on Linux the libraries libGL and GLib.
To run the tests that do without them:  make lint && .venv/bin/pytest --continue-on-collection-errors
EOF
exit 1
