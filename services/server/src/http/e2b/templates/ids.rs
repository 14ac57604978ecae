//! E2B's names for templates and builds.

use sandfleet_events::{ApiError, BuildId, Template, TemplateId, Uid, excerpt};

/// What stands in a UUID of version 4 between the first 12 and the last 4 digits of a build's id.
const FILLER: &str = "-4000-8000-00000000";

/// The SDKs parse a build's id as a UUID.
pub(super) fn uuid_of(build: BuildId) -> String {
    let digits = build.plain().to_string();
    format!("{}-{}{FILLER}{}", &digits[..8], &digits[8..12], &digits[12..])
}

/// A template that was added, or is a snapshot, has no build, and goes by its image.
pub(super) fn build_of(template: &Template) -> String {
    let image = <[u8; 32]>::from(template.image);
    let of_image = || BuildId::new(u64::from_be_bytes(*image.first_chunk().expect("a digest has 32 bytes")));
    uuid_of(template.build.unwrap_or_else(of_image))
}

pub(super) fn build_in(uuid: &str) -> Result<BuildId, ApiError> {
    let digits = uuid.replacen(FILLER, "", 1).replacen('-', "", 1);
    let missing = |_| ApiError::not_found(format!("build {} was not found: check the id", excerpt(uuid)));
    digits.parse::<Uid>().map(|uid| BuildId::new(uid.0)).map_err(missing)
}

/// A name that no template could have is `not_found`.
pub(super) fn name_in(text: &str) -> Result<TemplateId, ApiError> {
    text.parse().map_err(|error: ApiError| ApiError::not_found(error.message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_builds_id_comes_back_from_its_uuid() {
        let build = BuildId::new(0x0123_4567_4000_8000);
        assert_eq!(uuid_of(build), "01234567-4000-4000-8000-000000008000");
        assert_eq!(build_in(&uuid_of(build)), Ok(build));
        assert!(build_in("01234567-4000-4000-9000-000000008000").is_err());
    }
}
