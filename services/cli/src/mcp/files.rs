//! The tools for files.

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http_body_util::BodyExt;
use hyper::Method;
use rmcp::schemars::{self, JsonSchema};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::sandboxes::id_in;
use crate::client::{Call, Client};

const MAX_READ_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Encoding {
    #[default]
    Text,
    Base64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadArguments {
    /// The sandbox's id.
    sandbox: String,
    /// A relative path starts from the user's home.
    path: String,
    /// How many bytes to pass over, such as the `next_offset` of the last read.
    #[serde(default)]
    offset: u64,
}

#[derive(Serialize, JsonSchema)]
pub struct ReadResult {
    content: String,
    /// It is base64 if the bytes are not text.
    encoding: Encoding,
    /// Set if the file goes on.
    #[serde(skip_serializing_if = "Option::is_none")]
    next_offset: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteArguments {
    /// The sandbox's id.
    sandbox: String,
    /// A relative path starts from the user's home.
    path: String,
    /// All that the file is to hold.
    content: String,
    /// How `content` is written.
    #[serde(default)]
    encoding: Encoding,
}

#[derive(Serialize, JsonSchema)]
pub struct WriteResult {
    /// The size of the file.
    bytes: usize,
}

pub async fn read(client: &Client, arguments: ReadArguments) -> anyhow::Result<ReadResult> {
    let ReadArguments { sandbox, path, offset } = arguments;
    let call = Call::get(format!("sandboxes/{}/files", id_in(&sandbox)?)).with("path", [path]);
    let mut body = client.open(&call).await?;
    let mut passed = 0;
    let mut bytes = Vec::new();
    while bytes.len() <= MAX_READ_BYTES
        && let Some(frame) = body.frame().await
    {
        let data = frame.context("the file broke off")?.into_data().unwrap_or_default();
        let skipped = (offset - passed).min(data.len() as u64);
        passed += skipped;
        bytes.extend_from_slice(&data[skipped as usize..]);
    }
    ensure!(passed == offset, "offset: {offset} is past the file's end: use at most {passed}");
    Ok(piece_of(&bytes, offset))
}

/// A piece of text ends with a whole character.
fn piece_of(bytes: &[u8], offset: u64) -> ReadResult {
    let piece = &bytes[..bytes.len().min(MAX_READ_BYTES)];
    let text = match str::from_utf8(piece) {
        Err(error) if error.error_len().is_none() && piece.len() < bytes.len() => {
            str::from_utf8(&piece[..error.valid_up_to()])
        }
        whole => whole,
    };
    let (content, encoding, length) = match text {
        Ok(text) if !text.contains('\0') => (text.to_owned(), Encoding::Text, text.len()),
        _ => (BASE64_STANDARD.encode(piece), Encoding::Base64, piece.len()),
    };
    ReadResult { content, encoding, next_offset: (length < bytes.len()).then(|| offset + length as u64) }
}

pub async fn write(client: &Client, arguments: WriteArguments) -> anyhow::Result<WriteResult> {
    let WriteArguments { sandbox, path, mut content, encoding } = arguments;
    let content = match encoding {
        Encoding::Text => content.into_bytes(),
        Encoding::Base64 => {
            content.retain(|character| !character.is_ascii_whitespace());
            BASE64_STANDARD.decode(content).context("content: is not base64")?
        }
    };
    let bytes = content.len();
    let call = Call::new(Method::PUT, format!("sandboxes/{}/files", id_in(&sandbox)?));
    client.call::<IgnoredAny>(&call.with("path", [path]).bytes(content.into()).repeatable()).await?;
    Ok(WriteResult { bytes })
}
