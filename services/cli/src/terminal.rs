//! The user's terminal, lent to a program in a sandbox.

use std::io::{self, IsTerminal};

use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use sandfleet_guest_protocol::{Pty, Size};

/// Every image that has any terminal's description has this one's.
pub const TERM: &str = "xterm-256color";
const CUT_OFF: &[u8] = b"\r~.";

/// Keys reach the program as they are pressed, until this is dropped.
pub struct Terminal(Termios);

impl Terminal {
    /// None if the input is not a terminal.
    pub fn take() -> io::Result<Option<Self>> {
        if !io::stdin().is_terminal() {
            return Ok(None);
        }
        let before = tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Some(Self(before)))
    }

    pub fn pty(&self) -> Pty {
        let size = tcgetwinsize(stdin()).ok().filter(|size| size.ws_col > 0 && size.ws_row > 0);
        Pty {
            size: size
                .map_or(Size { cols: 80, rows: 24 }, |size| Size { cols: size.ws_col, rows: size.ws_row }),
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // This fails only if the terminal is gone.
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

/// Watches for Enter, `~` and `.` in a row, which is the way out when nothing answers.
#[derive(Default)]
pub struct Keys {
    matched: usize,
}

impl Keys {
    pub fn ask_to_leave(&mut self, pressed: &[u8]) -> bool {
        pressed.iter().any(|&key| {
            self.matched = if CUT_OFF.get(self.matched) == Some(&key) {
                self.matched + 1
            } else {
                (key == b'\r').into()
            };
            self.matched == CUT_OFF.len()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_way_out_starts_a_line_and_may_come_key_by_key() {
        let mut keys = Keys::default();
        let pressed: [&[u8]; 5] = [b"ls ~.", b"\r~/", b"\r\r", b"~", b"."];
        assert_eq!(pressed.map(|pressed| keys.ask_to_leave(pressed)), [false, false, false, false, true]);
    }
}
