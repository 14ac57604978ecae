//! Reads MessagePack from outside, where no length can be believed.

use rmp::Marker;
use rmp_serde::Deserializer;
use rmp_serde::decode::ReadRefReader;

const MAX_NESTING: usize = 32;

/// A reader of exactly one map, whose nesting cannot overflow the stack.
///
/// serde reserves up to 1 MiB on the word of each list's length, so every length is first proved true.
pub(crate) fn reader(bytes: &[u8]) -> Result<Deserializer<ReadRefReader<'_, [u8]>>, &'static str> {
    if rmp::decode::read_map_len(&mut &*bytes).is_err() {
        return Err("the message must be a MessagePack map or a JSON object");
    }
    match after_one_value(bytes) {
        None => Err("the MessagePack map is cut short or malformed: send one whole map"),
        Some([_, ..]) => Err("bytes follow the MessagePack map: send one map a message"),
        Some([]) => {
            let mut reader = Deserializer::from_read_ref(bytes);
            reader.set_max_depth(MAX_NESTING);
            Ok(reader)
        }
    }
}

fn after_one_value(mut rest: &[u8]) -> Option<&[u8]> {
    let mut values_due: u64 = 1;
    while values_due > 0 {
        let marker = Marker::from_u8(*rest.split_off_first()?);
        let mut length = |width: usize| {
            Some(rest.split_off(..width)?.iter().fold(0, |length, &byte| length << 8 | u64::from(byte)))
        };
        let (bytes, values) = match marker {
            Marker::FixStr(bytes) => (bytes.into(), 0),
            Marker::FixMap(pairs) => (0, 2 * u64::from(pairs)),
            Marker::FixArray(items) => (0, items.into()),
            Marker::FixPos(_) | Marker::FixNeg(_) | Marker::Null | Marker::True | Marker::False => (0, 0),
            Marker::U8 | Marker::I8 => (1, 0),
            Marker::U16 | Marker::I16 | Marker::FixExt1 => (2, 0),
            Marker::U32 | Marker::I32 | Marker::F32 => (4, 0),
            Marker::U64 | Marker::I64 | Marker::F64 => (8, 0),
            Marker::Str8 | Marker::Bin8 => (length(1)?, 0),
            Marker::Str16 | Marker::Bin16 => (length(2)?, 0),
            Marker::Str32 | Marker::Bin32 => (length(4)?, 0),
            Marker::Array16 => (0, length(2)?),
            Marker::Array32 => (0, length(4)?),
            Marker::Map16 => (0, 2 * length(2)?),
            Marker::Map32 => (0, 2 * length(4)?),
            // An extension has a byte for its type.
            Marker::FixExt2 => (3, 0),
            Marker::FixExt4 => (5, 0),
            Marker::FixExt8 => (9, 0),
            Marker::FixExt16 => (17, 0),
            Marker::Ext8 => (length(1)? + 1, 0),
            Marker::Ext16 => (length(2)? + 1, 0),
            Marker::Ext32 => (length(4)? + 1, 0),
            Marker::Reserved => return None,
        };
        rest = rest.get(usize::try_from(bytes).ok()?..)?;
        values_due = (values_due - 1).saturating_add(values);
    }
    Some(rest)
}
