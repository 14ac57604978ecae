//! The values of a sandbox's headers, which come from its tenant's secrets or from its own spec.

use sandfleet_events::agent::EgressOrder;
use sandfleet_events::{ApiError, EgressHeader, MAX_SECRET_BYTES, SecretName, SecretValue, TenantId};

use crate::keys::ring::Keys;
use crate::settings::Settings;
use crate::state::secrets::StoredSecret;

/// As E2B's SDKs write it.
const PLACEHOLDER: (&str, char) = ("${e2b.secrets.", '}');
/// Keeps an order within one message, however often a value names a long secret.
const MAX_VALUE_BYTES: usize = MAX_SECRET_BYTES + 1024;

pub(super) fn owner_of_secret(tenant: &TenantId, name: &SecretName) -> String {
    format!("tenant {tenant} named {name}")
}

/// So a value opens for no other host than the one that it was given for.
fn owner_of_value(tenant: &TenantId, header: &EgressHeader) -> String {
    format!("tenant {tenant} header {} for {}", header.header, header.host)
}

fn own_value(keys: &Keys, tenant: &TenantId, header: &EgressHeader) -> Option<SecretValue> {
    keys.decrypt_secret(&owner_of_value(tenant, header), header.encrypted.as_ref()?)
}

/// Leaves no value in the clear. One that is among `earlier` gets the same bytes, so that a repeat compares as equal.
pub(super) fn encrypt_values(
    headers: &mut [EgressHeader],
    earlier: &[EgressHeader],
    tenant: &TenantId,
    keys: &Keys,
    new_nonce: impl Fn() -> [u8; 16],
) -> Result<(), ApiError> {
    for header in headers {
        let Some(value) = header.value.take() else { continue };
        let owner = owner_of_value(tenant, header);
        let mut alike =
            earlier.iter().filter(|other| other.host == header.host && other.header == header.header);
        header.encrypted = match alike.find(|other| own_value(keys, tenant, other).as_ref() == Some(&value)) {
            Some(same) => same.encrypted.clone(),
            None => Some(keys.encrypt_secret(&owner, &value, new_nonce())?),
        };
    }
    Ok(())
}

enum Piece {
    Text(String),
    Secret(SecretName),
}

fn pieces_of(value: &str) -> Vec<Piece> {
    let mut parts = value.split(PLACEHOLDER.0);
    let mut pieces = vec![Piece::Text(parts.next().unwrap_or_default().to_owned())];
    for part in parts {
        match part.split_once(PLACEHOLDER.1).and_then(|(name, rest)| Some((name.parse().ok()?, rest))) {
            Some((name, rest)) => pieces.extend([Piece::Secret(name), Piece::Text(rest.to_owned())]),
            None => pieces.push(Piece::Text(format!("{}{part}", PLACEHOLDER.0))),
        }
    }
    pieces
}

/// Looks up the values of one tenant's headers.
pub(super) struct Values<'a> {
    pub settings: &'a Settings,
    pub tenant: &'a TenantId,
}

impl Values<'_> {
    /// None if this server lacks the key to its own value.
    fn pieces(&self, header: &EgressHeader) -> Option<Vec<Piece>> {
        match &header.secret {
            Some(name) => Some(vec![Piece::Secret(name.clone())]),
            None => Some(pieces_of(own_value(&self.settings.keys, self.tenant, header)?.expose())),
        }
    }

    fn stored(&self, name: &SecretName) -> Option<&StoredSecret> {
        self.settings.hints.secrets.find(self.tenant, name).map(|secret| &**secret)
    }

    /// In order, and each once.
    pub fn secrets_in(&self, headers: &[EgressHeader]) -> Vec<SecretName> {
        let pieces = headers.iter().filter_map(|header| self.pieces(header)).flatten();
        let name_in = |piece| if let Piece::Secret(name) = piece { Some(name) } else { None };
        let mut names: Vec<_> = pieces.filter_map(name_in).collect();
        names.sort();
        names.dedup();
        names
    }

    pub fn check_secrets_exist(&self, headers: &[EgressHeader]) -> Result<(), ApiError> {
        match self.secrets_in(headers).into_iter().find(|name| self.stored(name).is_none()) {
            Some(name) => Err(ApiError::invalid(format!(
                "egress: a header needs the secret {name}, which tenant {} does not have: store it with \
                 `sandfleet secret set NAME`, and give that name here, never the value",
                self.tenant
            ))),
            None => Ok(()),
        }
    }

    /// Whether this server has the keys to all that they need.
    pub fn can_open(&self, headers: &[EgressHeader]) -> bool {
        let names = self.secrets_in(headers);
        let stored = names.iter().filter_map(|name| self.stored(name)).map(|secret| &secret.value);
        let own = headers.iter().filter_map(|header| header.encrypted.as_ref());
        stored.chain(own).all(|value| self.settings.keys.get(value.key).is_some())
    }

    /// An order with these headers' values, and with no policy yet.
    pub fn order(&self, headers: &[EgressHeader]) -> EgressOrder {
        let mut order = EgressOrder::default();
        for header in headers {
            let (value, secrets) = self.of(header).unzip();
            order.values.push(value);
            order.embedded.extend(secrets.filter(|_| header.secret.is_none()).into_iter().flatten());
        }
        order
    }

    /// Its value, and the secrets in that. None if one is gone or cannot be opened, or if the whole is too long.
    fn of(&self, header: &EgressHeader) -> Option<(SecretValue, Vec<SecretValue>)> {
        let (mut value, mut secrets) = (header.prefix.clone(), Vec::new());
        for piece in self.pieces(header)? {
            match piece {
                Piece::Text(text) => value.push_str(&text),
                Piece::Secret(name) => {
                    let owner = owner_of_secret(self.tenant, &name);
                    let secret = self.settings.keys.decrypt_secret(&owner, &self.stored(&name)?.value)?;
                    value.push_str(secret.expose());
                    secrets.push(secret);
                }
            }
            if value.len() > MAX_VALUE_BYTES {
                return None;
            }
        }
        Some((value.into(), secrets))
    }
}
