# shellcheck shell=sh
set -e
name=$1 home=/home/$1 id=1000 shell=/bin/bash
touch /etc/passwd /etc/group
if ! cut -d: -f1 /etc/passwd | grep -qFx "$name"; then
    while grep -q "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
    [ -x $shell ] || shell=/bin/sh
    group=$(grep "^$name:" /etc/group | cut -d: -f3)
    [ -n "$group" ] || echo "$name:x:$id:" >>/etc/group
    echo "$name:x:$id:${group:=$id}::$home:$shell" >>/etc/passwd
    [ ! -f /etc/shadow ] || echo "$name:*:1::::::" >>/etc/shadow
    mkdir -p "$home"
    [ ! -d /etc/skel ] || cp -RP /etc/skel/. "$home"
    chown -hR "$id:$group" "$home"
fi
# The default user has sudo, once the image has that program.
if [ "$name" = user ] && [ ! -e /etc/sudoers.d/user ]; then
    mkdir -p /etc/sudoers.d
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
    chmod 440 /etc/sudoers.d/user
fi
