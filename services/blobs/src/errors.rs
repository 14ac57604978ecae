//! Failures, in words for whoever asked. An outage has the code `unavailable`, and damage has `internal`.

use std::error::Error;
use std::fmt::Display;

use sandfleet_bus::internal::BusError;
use sandfleet_events::{ApiError, Digest, ErrorCode};

const MAX_CAUSE_CHARS: usize = 200;

pub(crate) fn nats_failed(error: BusError) -> ApiError {
    ApiError::unavailable(format!("{error}: try again"))
}

/// What to do about damage, which depends on when it is found.
#[derive(Clone, Copy, strum::Display)]
pub(crate) enum Remedy {
    #[strum(to_string = "add its template again with --upload-all")]
    UploadAgain,
    /// The blob has only just been written.
    #[strum(to_string = "check the service, and try again")]
    CheckService,
}

pub(crate) fn damaged(digest: Digest, store: &str, why: impl Display, remedy: Remedy) -> ApiError {
    ApiError::new(
        ErrorCode::Internal,
        format!("blob {digest:.12} is damaged in {store}, since {why}: {remedy}"),
    )
}

/// The innermost error, such as "Connection refused". Those around it only repeat the request.
pub(crate) fn root_cause(error: &(dyn Error + 'static)) -> String {
    let mut cause = error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    without_xml(&cause.to_string())
}

/// Keeps only the code of an error of S3's. The rest can quote keys and signatures, and tenants read these messages.
pub(crate) fn without_xml(text: &str) -> String {
    let words = text.split('<').next().unwrap_or_default();
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next());
    let cause = format!("{words}{}", code.unwrap_or_default());
    cause.trim_end_matches([':', ' ']).chars().filter(|c| !c.is_control()).take(MAX_CAUSE_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_of_s3_keeps_its_code_and_loses_the_key() {
        let answer = "403 Forbidden: <?xml version=\"1.0\"?>\n<Error><Code>SignatureDoesNotMatch</Code>\
                      <AWSAccessKeyId>AKIA1</AWSAccessKeyId></Error>";
        assert_eq!(without_xml(answer), "403 Forbidden: SignatureDoesNotMatch");
        assert_eq!(without_xml("502 Bad Gateway: <html>"), "502 Bad Gateway");
        assert_eq!(without_xml(&"\u{1b}a".repeat(1000)), "a".repeat(MAX_CAUSE_CHARS));
    }
}
