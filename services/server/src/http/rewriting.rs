//! What changes in the headers between a visitor's browser and a program on a sandbox's port.

use std::num::NonZeroU16;

use axum::http::header::{HOST, LOCATION, ORIGIN, REFERER, REFERRER_POLICY, SET_COOKIE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use sandfleet_bus::internal::is_loopback;
use sandfleet_events::SandboxSpec;

const FORWARDED_HOST: &str = "x-forwarded-host";
pub(super) const FORWARDED_PROTO: &str = "x-forwarded-proto";

/// The `Host` that a port sees, unless it is to see the caller's.
pub(super) fn inner_host(spec: &SandboxSpec, port: NonZeroU16) -> HeaderValue {
    let named = spec.host_for(port).and_then(|host| host.try_into().ok());
    named.unwrap_or_else(|| format!("localhost:{port}").try_into().expect("a port is digits"))
}

/// As a reverse proxy does, which tells the program the name that was asked for.
pub(super) fn mask_host(headers: &mut HeaderMap, inner: HeaderValue) {
    if let Some(outer) = headers.insert(HOST, inner) {
        headers.insert(FORWARDED_HOST, outer);
    }
}

/// Makes a visit look local. Dev servers refuse a `Host` that they do not know, and an `Origin` that is not their `Host`.
pub(super) struct Disguise {
    /// The scheme and the host that the browser uses.
    outer_origin: String,
    inner_host: String,
    port: NonZeroU16,
}

impl Disguise {
    pub fn put_on(request: &mut HeaderMap, scheme: &str, inner: HeaderValue, port: NonZeroU16) -> Self {
        let text = |host: &HeaderValue| host.to_str().unwrap_or_default().to_owned();
        let inner_host = text(&inner);
        let outer_host = request.insert(HOST, inner).as_ref().map(text).unwrap_or_default();
        for name in ["forwarded", FORWARDED_HOST, FORWARDED_PROTO, "x-forwarded-port"] {
            request.remove(name);
        }
        let inner_origin = format!("http://{inner_host}");
        for name in [ORIGIN, REFERER] {
            rebase(request, name, |host| host.eq_ignore_ascii_case(&outer_host), &inner_origin);
        }
        Self { outer_origin: format!("{scheme}://{outer_host}"), inner_host, port }
    }

    /// A redirect to the program itself leads back through the link.
    pub fn take_off(&self, response: &mut HeaderMap) {
        let is_own_port = |authority: Authority| {
            (is_loopback(authority.host()) || authority.host() == "0.0.0.0")
                && authority.port_u16().unwrap_or(80) == self.port.get()
        };
        let is_inner =
            |host: &str| host.eq_ignore_ascii_case(&self.inner_host) || host.parse().is_ok_and(is_own_port);
        rebase(response, LOCATION, is_inner, &self.outer_origin);
    }
}

/// Gives the URL in that header another origin, if `is_meant` holds for its host and port.
fn rebase(headers: &mut HeaderMap, name: HeaderName, is_meant: impl Fn(&str) -> bool, origin: &str) {
    let rebased = headers.get(&name).and_then(|value| {
        let url = str::from_utf8(value.as_bytes()).ok()?;
        let rest = ["http://", "https://"].iter().find_map(|scheme| url.strip_prefix(scheme))?;
        let (host, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        is_meant(host).then(|| HeaderValue::try_from(format!("{origin}{path}")).ok())?
    });
    if let Some(rebased) = rebased {
        headers.insert(name, rebased);
    }
}

/// Keeps a page to its own host name, and that name, which is all that a visitor needs, from other sites.
pub(super) fn confine(response: &mut HeaderMap) {
    let cookies: Vec<_> = response.get_all(SET_COOKIE).iter().filter_map(without_domain).collect();
    response.remove(SET_COOKIE);
    response.extend(cookies.into_iter().map(|cookie| (SET_COOKIE, cookie)));
    // It would clear the cookies of the whole domain.
    response.remove("clear-site-data");
    if !response.get_all(REFERRER_POLICY).iter().eq(["no-referrer"]) {
        response.insert(REFERRER_POLICY, HeaderValue::from_static("same-origin"));
    }
    // This takes `document.domain` away, with which two pages could share an origin.
    response.insert("origin-agent-cluster", HeaderValue::from_static("?1"));
    response.insert("x-robots-tag", HeaderValue::from_static("noindex"));
}

fn without_domain(cookie: &HeaderValue) -> Option<HeaderValue> {
    let is_domain = |attribute: &[u8]| {
        let name = attribute.split(|&byte| byte == b'=').next().unwrap_or_default();
        name.trim_ascii().eq_ignore_ascii_case(b"domain")
    };
    let mut parts = cookie.as_bytes().split(|&byte| byte == b';');
    let kept: Vec<_> = parts.next().into_iter().chain(parts.filter(|part| !is_domain(part))).collect();
    HeaderValue::from_bytes(&kept.join(&b';')).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(pairs: &[(&'static str, &'static str)]) -> HeaderMap {
        pairs
            .iter()
            .map(|&(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)))
            .collect()
    }

    #[test]
    fn only_the_links_own_origin_is_disguised() {
        let mut request = headers(&[
            ("host", "a.test"),
            ("origin", "https://a.test.example"),
            ("referer", "https://a.test/page?b"),
            ("x-forwarded-host", "a.test"),
        ]);
        let inner = HeaderValue::from_static("localhost:3000");
        let disguise = Disguise::put_on(&mut request, "https", inner, 3000.try_into().unwrap());
        let expected = [
            ("host", "localhost:3000"),
            ("origin", "https://a.test.example"),
            ("referer", "http://localhost:3000/page?b"),
        ];
        assert_eq!(request, headers(&expected));
        for (sent, seen) in [
            ("http://localhost:3000/next#c", "https://a.test/next#c"),
            ("http://127.0.0.1:3000", "https://a.test"),
            ("http://localhost:3001/", "http://localhost:3001/"),
            ("/login?then=http://localhost:3000/", "/login?then=http://localhost:3000/"),
        ] {
            let mut response = headers(&[("location", sent)]);
            disguise.take_off(&mut response);
            assert_eq!(response["location"], seen);
        }
    }

    #[test]
    fn every_cookie_is_kept_and_none_reaches_another_host() {
        let mut response =
            headers(&[("set-cookie", "domain=1; DOMAIN = test; Path=/"), ("set-cookie", "b=2;Domain=.test")]);
        confine(&mut response);
        assert!(response.get_all(SET_COOKIE).iter().eq(["domain=1; Path=/", "b=2"]), "{response:?}");
    }
}
