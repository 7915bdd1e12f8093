use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TaskArn(Arc<str>);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a task ARN")]
pub struct InvalidArn(String);

impl TaskArn {
    /// The id is used in paths and unit names, so it is restricted to letters, digits and hyphens.
    pub fn parse(text: &str) -> Result<Self, InvalidArn> {
        let arn = Self(text.into());
        let plain_id = (1..=128).contains(&arn.id().len())
            && arn.id().bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
        if plain_id && text.len() <= 2048 && text.bytes().all(|b| b.is_ascii_graphic()) {
            Ok(arn)
        } else {
            Err(InvalidArn(crate::domain::util::truncate(text, 200).to_owned()))
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn id(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    pub fn short_id(&self) -> &str {
        short_id(self.id())
    }

    /// Twenty hex digits derived from the ARN and `name`, so that creating a resource twice causes a
    /// name conflict instead of a duplicate.
    pub(super) fn suffix_for(&self, name: &str) -> String {
        format!("{:032x}", self.hash_with(name))[12..].to_owned()
    }

    /// Derived deterministically from the ARN and `name`.
    pub fn uuid_for(&self, name: &str) -> Uuid {
        Uuid::from_u128(self.hash_with(name))
    }

    pub(super) fn hash_with(&self, name: &str) -> u128 {
        Uuid::new_v5(&Uuid::NAMESPACE_URL, format!("{}/{name}", self.0).as_bytes()).as_u128()
    }
}

/// Enough of a task's or container's id for a person to tell it from others.
pub fn short_id(id: &str) -> &str {
    crate::domain::util::truncate(id, 12)
}

impl fmt::Display for TaskArn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// These ids act as bearer tokens, so the types cannot be printed.
macro_rules! bearer_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn new(id: &str) -> Self {
                Self(id.into())
            }

            pub fn expose(&self) -> &str {
                &self.0
            }
        }

        impl std::borrow::Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        /// Only a packed task gets the id itself.
        impl Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                let text = if to.is_human_readable() { stringify!($name) } else { &self.0 };
                to.serialize_str(text)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(stringify!($name))
            }
        }
    };
}

bearer_id! {
    /// The last part of a role's credentials URL.
    CredentialsId
}

bearer_id! {
    /// The part of a container's metadata URL that names the container.
    EndpointId
}

impl CredentialsId {
    pub const MOUNT_PREFIX: &str = "mount-";

    /// An id for a mount helper, whose command line is public. The original id cannot be derived from
    /// it. Running mounts use it, so the derivation must never change.
    pub fn for_mounts(&self) -> Self {
        let hash = Uuid::new_v5(&Uuid::NAMESPACE_URL, self.path().as_bytes());
        Self::new(&format!("{}{hash}", Self::MOUNT_PREFIX))
    }

    /// Where the credentials are served.
    pub fn path(&self) -> String {
        format!("/v2/credentials/{}", self.0)
    }

    pub fn redact(&self, message: &str) -> String {
        message.replace(&self.path(), "/v2/credentials/<redacted>")
    }
}

impl EndpointId {
    pub fn random() -> Self {
        Self::new(&Uuid::new_v4().to_string())
    }
}
