//! `POST /files`

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::fchown;
use std::path::Path;

use hyper::header::CONTENT_TYPE;
use sandfleet_guest_protocol::RpcError;
use serde::Serialize;

use super::attributes::{Metadata, metadata_in, replace_metadata};
use super::multipart::Form;
use super::new_file::{NewFile, open_finished};
use super::staging::Staged;
use super::{CHUNK_BYTES, Target, cannot, entry, make_parents, threads};
use crate::answer::{Answer, json};
use crate::guard;
use crate::request::{Request, header};
use crate::users::{User, is_root};
use crate::writers::Stoppable;

const MAX_FILES: usize = 10_000;

#[derive(Serialize)]
struct Written {
    name: String,
    path: String,
    #[serde(rename = "type")]
    kind: &'static str,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

/// A bad `target` too is refused only once the body has been read.
pub(crate) async fn upload(request: Request, target: Result<Target, RpcError>) -> Result<Answer, RpcError> {
    let metadata = metadata_in(request.headers());
    let content_type = header(request.headers(), CONTENT_TYPE).to_owned();
    let written = threads::consume(request, move |body| {
        let ((user, query), metadata) = (target?, metadata?);
        let path = query.path.filter(|path| !path.is_empty());
        if content_type.to_ascii_lowercase().starts_with("multipart/") {
            return write_form(Form::new(body, &content_type)?, path.as_deref(), &user, &metadata);
        }
        let path = path.ok_or_else(|| RpcError::invalid("path: name the file to write"))?;
        Ok(vec![write(&user.resolve(&path), body, &user, &metadata)?])
    });
    Ok(json(&written.await?))
}

fn write_form(
    mut form: Form,
    path: Option<&str>,
    user: &User,
    metadata: &Metadata,
) -> Result<Vec<Written>, RpcError> {
    let mut written = Vec::new();
    while let Some(mut part) = form.next_file()? {
        if path.is_some() && !written.is_empty() {
            return Err(RpcError::invalid(
                "path: names one file, and the form has more: leave it out, and give each a filename",
            ));
        }
        if written.len() == MAX_FILES {
            return Err(RpcError::invalid(format!(
                "the form has over {MAX_FILES} files: send the rest in another"
            )));
        }
        let name = path.map(str::to_owned).or_else(|| part.file_name());
        let name =
            name.ok_or_else(|| RpcError::invalid("a part has no filename: give it one, or set `path`"))?;
        written.push(write(&user.resolve(&name), &mut part, user, metadata)?);
    }
    Ok(written)
}

fn write(path: &Path, content: &mut dyn Read, user: &User, metadata: &Metadata) -> Result<Written, RpcError> {
    guard::check(path)
        .and_then(|()| make_parents(path, user))
        .and_then(|()| guard::follow(path))
        .and_then(|real| fill(&real, &mut Stoppable::new(content, &real), user, metadata))
        .map_err(cannot("write", path))?;
    let path_text = path.to_string_lossy().into_owned();
    Ok(Written { name: entry::name_of(path), path: path_text, kind: "file", metadata: metadata.clone() })
}

/// In place, as envd does: those who watch expect a creation, a change of owner and a write, and no more.
fn fill(path: &Path, content: &mut dyn Read, user: &User, metadata: &Metadata) -> io::Result<()> {
    if let Some(new) = create_if_free(path)? {
        label(&new.file, user, metadata)?;
        let mut writer = BufWriter::with_capacity(CHUNK_BYTES, &new.file);
        io::copy(content, &mut writer)?;
        writer.flush()?;
        drop(writer);
        new.keep();
        return Ok(());
    }
    let staged = Staged::receive(content, path)?;
    // The file may have gone, or come again, while the content arrived.
    loop {
        if let Some(old) = open_finished(path)? {
            return staged.replace(&old, || label(&old, user, metadata));
        }
        if let Some(new) = create_if_free(path)? {
            staged.replace(&new.file, || label(&new.file, user, metadata))?;
            new.keep();
            return Ok(());
        }
    }
}

fn create_if_free(path: &Path) -> io::Result<Option<NewFile>> {
    match NewFile::create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(None),
        created => created.map(Some),
    }
}

fn label(file: &File, user: &User, metadata: &Metadata) -> io::Result<()> {
    replace_metadata(file, metadata)?;
    // Without root there is one user, and the call is made only for those who watch.
    fchown(file, Some(user.uid), Some(user.gid)).or_else(|error| if is_root() { Err(error) } else { Ok(()) })
}
