//! A container's `x-ecsd.` Docker labels, with which a task opts into ecsd's own features.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::{ContainerSpec, TaskSpec, is_plain_name};
use crate::domain::config::label_value;
use crate::domain::util::{closest, truncate};

const PREFIX: &str = "x-ecsd.";
/// Docker knows these by name on every architecture.
const SIGNALS: [&str; 9] = ["HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "CONT", "WINCH"];
/// A stop reason is short, and must have room for the advice.
pub(super) const MAX_QUOTED_BYTES: usize = 60;

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumIter,
    strum::IntoStaticStr,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "kebab-case", prefix = "x-ecsd.")]
pub enum Label {
    StopDelay,
    PreStop,
    MaxRuntime,
    SecretFiles,
    SecretRefresh,
    SecretSignal,
    ExpandEnv,
    DiskLimit,
}

impl Label {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Each message completes "container NAME ...".
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum LabelError {
    #[error("has the unknown label {name:?}; did you mean {nearest}?")]
    Unknown { name: String, nearest: Label },
    #[error("has the invalid label {label}={value:?}: {advice}")]
    Invalid { label: Label, value: String, advice: String },
    #[error("has the label {label}, which needs {missing} too")]
    Incomplete { label: Label, missing: Label },
}

/// What a container's labels ask for. An invalid label has no effect.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Extensions {
    /// The valid labels, with their values as written.
    pub labels: BTreeMap<Label, String>,
    pub stop_delay: Option<Duration>,
    /// A program and its arguments.
    pub pre_stop: Option<Vec<String>>,
    pub max_runtime: Option<Duration>,
    pub secret_files: Vec<String>,
    pub secret_refresh: Option<Duration>,
    pub secret_signal: Option<String>,
    pub expands_variables: bool,
    pub disk_limit_bytes: Option<u64>,
    /// Stops a new task. A task that another agent has started keeps running.
    pub error: Option<Box<LabelError>>,
}

impl Extensions {
    /// `labels` are all of the container's, and `secrets` the names of its secret variables.
    pub fn parse(labels: &BTreeMap<String, String>, secrets: &[&str]) -> Self {
        let mut extensions = Self::default();
        let ours = labels.iter().filter(|(name, _)| name.trim().to_lowercase().starts_with(PREFIX));
        let errors: Vec<_> =
            ours.filter_map(|(name, value)| extensions.add(name, value, secrets).err()).collect();
        let error = errors.into_iter().next().or_else(|| extensions.missing_label());
        Self { error: error.map(Box::new), ..extensions }
    }

    fn add(&mut self, name: &str, value: &str, secrets: &[&str]) -> Result<(), LabelError> {
        let quoted = |text| truncate(text, MAX_QUOTED_BYTES).to_owned();
        let Some(label) = Label::iter().find(|label| label.name() == name.trim()) else {
            let name = quoted(name);
            let nearest = closest(&name, Label::iter()).expect("there are labels");
            return Err(LabelError::Unknown { name, nearest });
        };
        let invalid = |advice| LabelError::Invalid { label, value: quoted(value), advice };
        self.set(label, value.trim(), secrets).map_err(invalid)?;
        self.labels.insert(label, value.to_owned());
        Ok(())
    }

    fn set(&mut self, label: Label, value: &str, secrets: &[&str]) -> Result<(), String> {
        match label {
            Label::StopDelay => self.stop_delay = Some(label_value::duration(value)?),
            Label::PreStop => self.pre_stop = Some(command(value)?),
            Label::MaxRuntime => self.max_runtime = Some(period(value)?),
            Label::SecretFiles => self.secret_files = file_names(value, secrets)?,
            Label::SecretRefresh => self.secret_refresh = Some(period(value)?),
            Label::SecretSignal => self.secret_signal = Some(signal(value)?),
            Label::ExpandEnv => self.expands_variables = label_value::boolean(value)?,
            Label::DiskLimit => self.disk_limit_bytes = Some(label_value::bytes(value)?),
        }
        Ok(())
    }

    fn missing_label(&self) -> Option<LabelError> {
        let needs = [
            (Label::SecretRefresh, Label::SecretFiles),
            (Label::SecretSignal, Label::SecretRefresh),
        ];
        let has = |label| self.labels.contains_key(&label);
        let (label, missing) =
            needs.into_iter().find(|&(label, other)| has(label) && !has(other))?;
        Some(LabelError::Incomplete { label, missing })
    }
}

fn period(text: &str) -> Result<Duration, String> {
    let period = label_value::duration(text)?;
    if period < Duration::from_secs(1) { Err("write at least 1s".into()) } else { Ok(period) }
}

/// A shell command may also start with `[`, as in `[ -f /pid ] && ...` or `[ "$A" ] && ...`.
fn command(text: &str) -> Result<Vec<String>, String> {
    const ADVICE: &str = r#"write a shell command, or a JSON array such as ["nginx","-s","quit"]"#;
    let is_shell_test = |rest: &str| {
        let test = rest.split_once(" ]").map(|(test, _)| test);
        rest.starts_with([' ', '['])
            && test.is_some_and(|it| !it.contains("\",") && !it.contains("',"))
    };
    let in_shell = |script: &str| ["/bin/sh", "-c", script].map(str::to_owned).into();
    let words: Vec<String> = match serde_json::from_str::<Vec<String>>(text) {
        // The two forms of a health check's command.
        Ok(words) => match &words[..] {
            [form, script @ ..] if form == "CMD-SHELL" => in_shell(&script.join(" ")),
            [form, words @ ..] if form == "CMD" => words.into(),
            _ => words,
        },
        Err(_)
            if text.is_empty() || text.strip_prefix('[').is_some_and(|it| !is_shell_test(it)) =>
        {
            Vec::new()
        }
        Err(_) => in_shell(text),
    };
    if words.first().is_some_and(|program| !program.is_empty()) {
        Ok(words)
    } else {
        Err(ADVICE.into())
    }
}

fn file_names(text: &str, secrets: &[&str]) -> Result<Vec<String>, String> {
    let names = label_value::list(text).ok().filter(|names| !names.is_empty());
    let names = names.ok_or("write names from the container's secrets, separated by commas")?;
    for name in &names {
        let quoted = truncate(name, MAX_QUOTED_BYTES);
        if !secrets.contains(&name.as_str()) {
            let nearest = closest(quoted, secrets).map(|it| format!("; did you mean {it}?"));
            return Err(format!("it has no secret {quoted:?}{}", nearest.unwrap_or_default()));
        }
        if !is_plain_name(name) {
            return Err(format!("{quoted:?} cannot be the name of a file"));
        }
    }
    Ok(names)
}

fn signal(text: &str) -> Result<String, String> {
    let upper = text.to_uppercase();
    match upper.strip_prefix("SIG").unwrap_or(&upper) {
        name if SIGNALS.contains(&name) => Ok(format!("SIG{name}")),
        _ => Err(format!("write one of SIG{}", SIGNALS.join(", SIG"))),
    }
}

impl ContainerSpec {
    pub fn extensions(&self) -> &Extensions {
        &self.features.extensions
    }
}

impl TaskSpec {
    /// For a label that limits the whole task: the lowest value, and the container that has it.
    pub fn lowest_limit<T: Ord>(
        &self,
        limit: impl Fn(&Extensions) -> Option<T>,
    ) -> Option<(T, usize)> {
        let containers = self.containers.iter().enumerate();
        containers.filter_map(|(index, spec)| Some((limit(spec.extensions())?, index))).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(labels: &[(&str, &str)]) -> Extensions {
        let labels = labels.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Extensions::parse(&labels, &["DB_PASSWORD", "TLS_KEY", "../x"])
    }

    #[test]
    fn values_are_read_as_people_write_them() {
        let read = parse(&[
            ("x-ecsd.stop-delay", " 15 s "),
            ("x-ecsd.max-runtime ", "1h30m"),
            ("x-ecsd.secret-files", "DB_PASSWORD, TLS_KEY,"),
            ("x-ecsd.secret-refresh", "5 min"),
            ("x-ecsd.secret-signal", "hup"),
            ("x-ecsd.expand-env", "True"),
            ("x-ecsd.disk-limit", "1.5 GB"),
            ("x-other", "ignored"),
        ]);
        let expected = Extensions {
            labels: read.labels.clone(),
            stop_delay: Some(Duration::from_secs(15)),
            max_runtime: Some(Duration::from_mins(90)),
            secret_files: vec!["DB_PASSWORD".into(), "TLS_KEY".into()],
            secret_refresh: Some(Duration::from_mins(5)),
            secret_signal: Some("SIGHUP".into()),
            expands_variables: true,
            disk_limit_bytes: Some(3 << 29),
            ..Extensions::default()
        };
        assert_eq!((read.labels.len(), read), (7, expected));
    }

    #[test]
    fn a_command_is_an_array_only_if_it_is_meant_as_one() {
        assert_eq!(command(r#"[ "a b", "$C" ]"#).unwrap(), ["a b", "$C"]);
        assert_eq!(command(r#"["CMD", "a", "b"]"#).unwrap(), ["a", "b"]);
        assert_eq!(command(r#"["CMD-SHELL", "a b"]"#), command("a b"));
        for shell in [
            r#"[ -f /p ] && curl -d '{"a":"b","c":1}'"#,
            "nginx -s quit",
            "[ -f /pid ] && kill 1",
            r#"[ "$A" ] || b"#,
            "[[ a ]]",
        ] {
            assert_eq!(command(shell).unwrap(), ["/bin/sh", "-c", shell]);
        }
        for broken in
            ["", "[]", r#"["a", 1]"#, "['a','b']", "[ 'a', 'b' ]", r#"["a""#, r#"[ "a", b ]"#]
        {
            assert!(command(broken).is_err(), "{broken}");
        }
    }

    #[test]
    fn an_error_names_the_label_and_what_to_write() {
        for (name, value, message) in [
            ("x-ecsd.stopdelay", "5s", "\"x-ecsd.stopdelay\"; did you mean x-ecsd.stop-delay?"),
            ("X-ECSD.PRE_STOP", "a", "did you mean x-ecsd.pre-stop?"),
            ("x-ecsd.max-runtime", "2", "x-ecsd.max-runtime=\"2\": write a number and a unit"),
            ("x-ecsd.max-runtime", "0", "at least 1s"),
            ("x-ecsd.disk-limit", "10", "such as 500MiB"),
            ("x-ecsd.expand-env", "", "true or false"),
            ("x-ecsd.secret-files", "db_pasword", "did you mean DB_PASSWORD?"),
            ("x-ecsd.secret-files", "../x", "cannot be the name of a file"),
            ("x-ecsd.secret-refresh", "5m", "needs x-ecsd.secret-files"),
            ("x-ecsd.secret-signal", "SIGKILL", "one of SIGHUP, SIGINT"),
        ] {
            let error = parse(&[(name, value)]).error.expect(name).to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
