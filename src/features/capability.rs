//! The attributes with which the host registers. ECS places a task only on a host that has all
//! those that the task requires.

use strum::IntoEnumIterator;

use crate::domain::task::Label;

pub struct Capability {
    pub name: String,
    pub value: Option<String>,
}

impl Capability {
    /// `ecs.capability.NAME`
    pub fn new(name: impl AsRef<str>) -> Self {
        Self { name: format!("ecs.capability.{}", name.as_ref()), value: None }
    }

    /// `com.amazonaws.ecs.capability.NAME`
    pub fn legacy(name: impl AsRef<str>) -> Self {
        Self { name: format!("com.amazonaws.ecs.capability.{}", name.as_ref()), value: None }
    }

    /// `ecs.capability.x-ecsd.NAME`. As custom attributes, these would take most of the ten that ECS allows.
    pub fn for_label(label: Label) -> Self {
        Self::new(label.name())
    }

    /// Whether this is the name of an attribute that upstream does not have, and that only placement
    /// constraints use.
    pub fn is_for_label(attribute: &str) -> bool {
        Label::iter().any(|label| Self::for_label(label).name == attribute)
    }

    /// An attribute whose name has neither prefix.
    pub fn attribute(name: &str, value: &str) -> Self {
        Self { name: name.to_owned(), value: Some(value.to_owned()) }
    }

    pub fn with_value(self, value: &str) -> Self {
        Self { value: Some(value.to_owned()), ..self }
    }
}

/// The names whose flag is true.
pub fn enabled<const N: usize>(names: [(&str, bool); N]) -> impl Iterator<Item = &str> {
    names.into_iter().filter_map(|(name, is_on)| is_on.then_some(name))
}
