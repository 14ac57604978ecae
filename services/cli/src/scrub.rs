//! Blanks secrets in this process's arguments, which every user of the machine can read.
//!
//! The secrets show for the moment before this runs, so the `SANDFLEET_*` variables are the safer way.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

const SECRET_OPTIONS: [&[u8]; 6] =
    [b"--token", b"--join-token", b"--nats", b"--nats-system", b"--env", b"-e"];
/// The place of `arg_start` in `/proc/self/stat`, counted from the field after the name.
const ARG_START_FIELD: usize = 45;

/// Best effort. Must run after the arguments are parsed.
pub fn hide_secret_arguments() {
    let hide = || {
        let arguments = fs::read("/proc/self/cmdline").ok()?;
        let blanked = Some(blanked(&arguments)).filter(|blanked| *blanked != arguments)?;
        let stat = fs::read_to_string("/proc/self/stat").ok()?;
        let address = stat.rsplit_once(") ")?.1.split(' ').nth(ARG_START_FIELD)?.parse().ok()?;
        File::options().write(true).open("/proc/self/mem").ok()?.write_all_at(&blanked, address).ok()
    };
    hide();
}

/// `arguments` are joined by NUL.
fn blanked(arguments: &[u8]) -> Vec<u8> {
    let mut blanked = arguments.to_vec();
    let mut is_value = false;
    for argument in blanked.split_mut(|&byte| byte == 0).take_while(|argument| *argument != b"--") {
        let name = argument.split(|&byte| byte == b'=').next().unwrap_or_default();
        let name = if name.starts_with(b"-e") { &name[..2] } else { name };
        let is_secret = SECRET_OPTIONS.contains(&name);
        let name_length = name.len();
        if std::mem::take(&mut is_value) {
            argument.fill(b'*');
        } else if is_secret {
            is_value = argument.len() == name_length;
            argument[name_length..].fill(b'*');
        }
    }
    blanked
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_secret_option_is_blanked_and_nothing_else() {
        let blank = |line: &str| {
            String::from_utf8(blanked(line.replace(' ', "\0").as_bytes())).unwrap().replace('\0', " ")
        };
        assert_eq!(
            blank("sf --token ab --nats=cd --nats-listen :1 -eA=b -e C=d -- grep -e x"),
            "sf --token ** --nats*** --nats-listen :1 -e*** -e *** -- grep -e x"
        );
    }
}
