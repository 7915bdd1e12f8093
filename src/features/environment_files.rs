//! Variables from files in S3. They often hold secrets, so no copy is written.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::try_join_all;

use super::aws_client::{CallError, TaskAwsClient};
use super::reason::{no_execution_role, prefixed};
use super::task_cache::TaskCache;
use super::{Capability, Feature, FeatureError};
use crate::domain::config;
use crate::domain::task::{ContainerRequest, Step, Task, TaskSpec};
use crate::domain::util::Secret;
use crate::platform::aws::S3Object;

/// A variable takes far more memory than its line in the file.
const MAX_VARIABLES: usize = 10_000;

#[derive(Debug, thiserror::Error)]
enum FetchError {
    #[error("cannot download the environment file {0}")]
    Download(String, #[source] CallError),
    #[error("the environment file {0} {1}")]
    Content(String, ContentError),
}

impl FetchError {
    fn with_prefix(self: Arc<Self>) -> FeatureError {
        let Self::Download(arn, source) = &*self else { return self.into() };
        let prefix = match S3Object::parse(arn) {
            _ if source.lacks_credentials() => no_execution_role("Environment file"),
            Some(S3Object { bucket, key }) => {
                format!("Unable to download env file with key {key} from bucket {bucket}, error")
            }
            None => format!(
                "Unable to parse bucket and key from s3 ARN specified in environmentFile {arn}, error"
            ),
        };
        prefixed(prefix, self)
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum ContentError {
    #[error("is not text")]
    Binary,
    #[error("has more than {MAX_VARIABLES} variables")]
    TooManyVariables,
}

type Variables = BTreeMap<String, Secret>;

pub struct EnvironmentFiles {
    aws_client: TaskAwsClient,
    /// By ARN.
    files: TaskCache<String, Variables, FetchError>,
}

impl EnvironmentFiles {
    pub fn new(aws_client: &TaskAwsClient) -> Self {
        Self { aws_client: aws_client.clone(), files: TaskCache::new() }
    }

    /// In the order in which the container lists them.
    async fn files_of(
        &self,
        spec: &TaskSpec,
        index: usize,
    ) -> Result<Vec<Arc<Variables>>, Arc<FetchError>> {
        let mut files = Vec::new();
        for arn in &spec.containers[index].features.environment_files {
            files.push(self.files.get_or_fetch(&spec.arn, arn.clone(), self.download(spec, arn)));
        }
        try_join_all(files).await
    }

    async fn download(&self, spec: &TaskSpec, arn: &str) -> Result<Variables, FetchError> {
        let bytes = self.aws_client.download(&spec.arn, arn).await;
        let bytes = bytes.map_err(|error| FetchError::Download(arn.to_owned(), error))?;
        parse(&bytes).map_err(|error| FetchError::Content(arn.to_owned(), error))
    }
}

/// Parses as upstream does: nothing is trimmed or unquoted, and within a file the last line wins.
fn parse(bytes: &[u8]) -> Result<Variables, ContentError> {
    let (text, _) = config::decode(bytes);
    if text.contains('\0') {
        return Err(ContentError::Binary);
    }
    let lines = text.split('\n').map(|line| line.strip_suffix('\r').unwrap_or(line));
    let pairs = lines.filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('='));
    let variables = pairs.filter(|(name, _)| !name.is_empty());
    if variables.clone().count() > MAX_VARIABLES {
        return Err(ContentError::TooManyVariables);
    }
    Ok(variables.map(|(name, value)| (name.to_owned(), Secret::new(value))).collect())
}

#[async_trait]
impl Feature for EnvironmentFiles {
    fn capabilities(&self) -> Vec<Capability> {
        vec![Capability::new("env-files.s3")]
    }

    fn must_prepare_for(&self, spec: &TaskSpec, index: usize, step: Step) -> bool {
        !step.gets_image() && !spec.containers[index].features.environment_files.is_empty()
    }

    async fn fetch_for(&self, task: &Task, index: usize) -> Result<(), FeatureError> {
        if task.containers[index].observed.is_none() {
            self.files_of(&task.spec, index).await.map_err(FetchError::with_prefix)?;
        }
        Ok(())
    }

    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        let files = self.files_of(&task.spec, index).await?;
        let variables = files.iter().flat_map(|file| file.iter());
        request
            .add_missing_variables(variables.map(|(name, value)| (name.as_str(), value.expose())));
        Ok(())
    }

    async fn after_containers_stop(&self, task: &Task) -> Result<(), FeatureError> {
        self.files.forget(&task.spec.arn);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    #[test]
    fn a_file_from_windows_reads_the_same_and_values_stay_as_typed() {
        let expected = [("A", "\"x\" = y "), ("B", "")]
            .map(|(name, value)| (name.to_owned(), Secret::new(value)));
        let clean = "A=old\n#C=1\nno sign\n=nameless\nA=\"x\" = y \nB=\n";
        for text in [clean.to_owned(), format!("\u{FEFF}{}", clean.replace('\n', "\r\n"))] {
            assert_eq!(parse(text.as_bytes()), Ok(expected.clone().into()));
        }
        assert_eq!(parse(b"A=a\0b"), Err(ContentError::Binary));
    }

    #[test]
    fn only_variables_count_towards_the_limit() {
        let file = |count| (0..count).map(|n| format!("# {n}\n\nV{n}=\n")).collect::<String>();
        assert_eq!(parse(file(MAX_VARIABLES).as_bytes()).unwrap().len(), MAX_VARIABLES);
        assert_eq!(parse(file(MAX_VARIABLES + 1).as_bytes()), Err(ContentError::TooManyVariables));
    }

    proptest! {
        #[test]
        fn however_a_file_is_saved_each_name_has_its_last_value(
            lines in vec(("(#[ -~]*|[a-z ]*)", "[A-C_][ab.]?", "[^\r\n\0]{0,12}"), 0..12),
            ending in select(&["\n", "\r\n"][..]),
            is_ended: bool,
            encoding in 0..4,
        ) {
            let written = lines.iter().map(|(noise, name, value)| format!("{noise}{ending}{name}={value}"));
            let text = Vec::from_iter(written).join(ending) + if is_ended { ending } else { "" };
            let marked = format!("\u{FEFF}{text}");
            let bytes = match encoding {
                0 => text.into_bytes(),
                1 => marked.into_bytes(),
                2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            };
            let meant = lines.into_iter().map(|(_, name, value)| (name, Secret::new(value)));
            prop_assert_eq!(parse(&bytes), Ok(meant.collect()));
        }
    }
}
