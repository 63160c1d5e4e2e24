#!/usr/bin/env bash
# Installs those of the named Debian or Ubuntu packages that are missing.
set -euo pipefail

if ! command -v dpkg-query >/dev/null; then
  echo "This is not Debian or Ubuntu; going on in the hope that it has the equivalents of: $*"
  exit
fi

missing=()
for package in "$@"; do
  [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
    missing+=("$package")
done
((${#missing[@]} > 0)) || exit 0

as_root=()
((EUID == 0)) || as_root=(sudo)
"${as_root[@]}" apt-get update
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "${missing[@]}"
