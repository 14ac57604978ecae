//! New tokens.

use sandfleet_events::{ApiError, Digest, IssuedToken, NewToken, TokenId};
use sandfleet_model::{Caller, Control};

use crate::state::Api;
use crate::tokens::new_secret;

impl Api {
    pub async fn create_token(&self, caller: &Caller, request: NewToken) -> Result<IssuedToken, ApiError> {
        let secret = request.token.as_deref().map_or_else(new_secret, |secret| secret.trim().to_owned());
        let id = TokenId::in_secret(&secret).filter(|id| id.is_well_kept_by(&secret)).ok_or_else(|| {
            ApiError::invalid(
                "token: is no secret that sandfleet made: copy it again, or leave it out for a new one",
            )
        })?;
        let token = request.validate(id, crate::clock::now())?;
        if let Some(tenant) = &token.tenant {
            self.check_may_create(tenant).await?;
        }
        let control = Control::CreateToken { token: token.clone(), digest: Digest::of_token(&secret) };
        self.fleet(caller).await?.control(control).await?;
        Ok(IssuedToken::new(token, secret))
    }
}
