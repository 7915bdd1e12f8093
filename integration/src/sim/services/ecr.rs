//! ECR's API, which hands out logins. The registry itself is a real one.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Call, Service};
use crate::sim::server::Refusal;
use crate::sim::shape::Field::Optional;
use crate::sim::shape::Shape::{self, List, Matching, Object};
use crate::sim::{ACCOUNT, Simulator};

pub const INPUT: Shape = Object(&[Optional("registryIds", List(&REGISTRY_ID, 1))]);
const REGISTRY_ID: Shape = Matching("an account's id", |text| {
    text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_digit())
});

/// By region and registry id.
#[derive(Default)]
pub struct Ecr(BTreeMap<(String, String), Login>);

struct Login {
    endpoint: String,
    password: String,
    lifetime: Duration,
}

impl Simulator {
    /// Declares that the host pre-pulls from a registry, so that its role may log in there without a task.
    pub fn expect_host_pulls(&self, region: &str, registry_id: &str) {
        self.shared.lock().services.host_registries.push((region.into(), registry_id.into()));
    }

    /// From now on, a registry's tokens are for the user `AWS` with this password, and each lasts
    /// for `lifetime`. `host` is where its images are. A registry with no login denies everybody.
    pub fn set_ecr_login(
        &self,
        region: &str,
        registry_id: &str,
        host: &str,
        password: &str,
        lifetime: Duration,
    ) {
        let login =
            Login { endpoint: format!("https://{host}"), password: password.into(), lifetime };
        self.shared.lock().services.ecr.0.insert((region.into(), registry_id.into()), login);
    }
}

pub fn registry_id(call: &Call) -> &str {
    call.input["registryIds"][0].as_str().unwrap_or(ACCOUNT)
}

impl Ecr {
    pub fn token(&self, call: &Call) -> Result<Value, Refusal> {
        let registry = (call.region.clone(), registry_id(call).into());
        let login = self.0.get(&registry).ok_or(Service::Ecr.denied())?;
        Ok(json!({"authorizationData": [{
            "authorizationToken": STANDARD.encode(format!("AWS:{}", login.password)),
            "expiresAt": (Timestamp::now() + login.lifetime).as_millisecond() as f64 / 1e3,
            "proxyEndpoint": login.endpoint,
        }]}))
    }
}
