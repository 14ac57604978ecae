//! A message's headers as NATS passes them on, unchecked. The NATS client drops its connection at malformed ones.

/// Each line as its name and value, or None for a malformed line. None in all if the version line is not a plain one.
fn lines(headers: &[u8]) -> Option<impl Iterator<Item = Option<(&str, &str)>>> {
    let lines = match headers {
        [] => "",
        headers => str::from_utf8(headers).ok()?.strip_prefix("NATS/1.0\r\n")?.strip_suffix("\r\n")?,
    };
    let is_name = |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_graphic());
    Some(lines.split_inclusive('\n').map(move |line| {
        let (name, value) = line.strip_suffix("\r\n")?.split_once(':')?;
        (is_name(name) && !value.contains('\r')).then_some((name, value))
    }))
}

pub(crate) fn are_well_formed(headers: &[u8]) -> bool {
    lines(headers).is_some_and(|mut lines| lines.all(|line| line.is_some()))
}

/// The last of that name, since NATS adds its own headers after the sender's.
pub(crate) fn value<'a>(headers: &'a [u8], name: &str) -> Option<&'a str> {
    lines(headers)?.flatten().filter(|(own, _)| *own == name).last().map(|(_, value)| value.trim())
}
