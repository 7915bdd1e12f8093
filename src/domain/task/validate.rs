//! Errors in a definition that stop the task before any container is created.

use super::spec::Condition;
use super::{
    ContainerSpec, LabelError, PlaceholderError, TaskArn, TaskSpec, VolumeSource, is_plain_name,
};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ValidationError {
    #[error("the task has no containers")]
    NoContainers,
    #[error("two containers are named {0}")]
    DuplicateName(String),
    #[error("container {0} has no image")]
    NoImage(String),
    #[error("container {container} depends on {missing}, which is not in the task")]
    UnknownDependency { container: String, missing: String },
    #[error(
        "container {container} has volumesFrom or a link to {missing}, which is not in the task"
    )]
    UnknownSource { container: String, missing: String },
    #[error(
        "container {container} waits for {target} to be HEALTHY, but {target} has no health check"
    )]
    NoHealthCheck { container: String, target: String },
    #[error("container {0} has healthCheckType docker but no health check")]
    EmptyHealthCheck(String),
    #[error("the containers' dependencies form a cycle: {}", .0.join(" -> "))]
    Cycle(Vec<String>),
    #[error("container {container} mounts the volume {missing}, which is not in the task")]
    UnknownVolume { container: String, missing: String },
    #[error("container {container} has a memory limit of {own} MiB, above the task's {task} MiB")]
    MemoryAboveTask { container: String, own: u64, task: u64 },
    #[error(
        "the volume name {0:?} is invalid: use letters, digits, hyphens, underscores and dots, and no dot first"
    )]
    VolumeName(String),
    #[error("the EBS volume {volume} cannot be used: {problem}")]
    Ebs { volume: String, problem: String },
    #[error("the S3 Files volume {volume} cannot be used: {problem}")]
    S3Files { volume: String, problem: String },
    #[error("container {container} has an invalid sharingStrategy: {problem}")]
    GpuShare { container: String, problem: String },
    #[error("container {container} {problem}")]
    Label { container: String, problem: LabelError },
    #[error("container {container} cannot expand its variable {variable}: {problem}")]
    Placeholder { container: String, variable: String, problem: PlaceholderError },
}

impl ValidationError {
    /// Uses upstream's prefix where it has one for this error, because alarms match on it.
    pub fn stop_reason(&self, arn: &TaskArn) -> String {
        match self {
            Self::Cycle(_) | Self::UnknownDependency { .. } | Self::NoHealthCheck { .. } => {
                format!("Task dependencies cannot be resolved, taskArn: {arn}: {self}")
            }
            Self::UnknownSource { .. } | Self::MemoryAboveTask { .. } => {
                format!("resource cannot be initialized for task {arn}: {self}")
            }
            _ => format!("InvalidTaskError: {self}"),
        }
    }
}

impl ContainerSpec {
    fn validate_extensions(&self) -> Result<(), ValidationError> {
        let container = self.name.clone();
        if let Some(problem) = self.extensions().error.as_deref().cloned() {
            return Err(ValidationError::Label { container, problem });
        }
        for (name, value) in self.environment.iter().filter(|_| self.extensions().expands_variables)
        {
            if let Err(problem) = self.segments(value) {
                let variable = name.clone();
                return Err(ValidationError::Placeholder { container, variable, problem });
            }
        }
        Ok(())
    }
}

impl TaskSpec {
    pub fn validate(&self) -> Result<(), ValidationError> {
        if self.containers.is_empty() {
            return Err(ValidationError::NoContainers);
        }
        // First, as a container that mounts it would otherwise be blamed.
        for (name, source) in &self.volumes {
            if let VolumeSource::Malformed(problem) = source {
                return Err(ValidationError::S3Files {
                    volume: name.clone(),
                    problem: problem.clone(),
                });
            }
        }
        (0..self.containers.len()).try_for_each(|index| self.validate_container(index))?;
        for (name, source) in &self.volumes {
            // Docker treats a name with a slash as a path, and volume plugins build paths from names.
            if source.docker_name().is_some_and(|name| !is_plain_name(name)) {
                return Err(ValidationError::VolumeName(name.clone()));
            }
            if let VolumeSource::Ebs(volume) = source {
                volume
                    .check()
                    .map_err(|problem| ValidationError::Ebs { volume: name.clone(), problem })?;
            }
        }
        self.cycle().map_or(Ok(()), |names| Err(ValidationError::Cycle(names)))
    }

    fn validate_container(&self, index: usize) -> Result<(), ValidationError> {
        let spec = &self.containers[index];
        let container = spec.name.clone();
        if self.index_of(&spec.name) != Some(index) {
            return Err(ValidationError::DuplicateName(container));
        }
        if spec.image.is_empty() {
            return Err(ValidationError::NoImage(container));
        }
        if spec.has_health_check && spec.docker.config.get("Healthcheck").is_none() {
            return Err(ValidationError::EmptyHealthCheck(container));
        }
        spec.validate_extensions()?;
        match &spec.features.gpu_share {
            Some(Err(problem)) => {
                return Err(ValidationError::GpuShare { container, problem: problem.clone() });
            }
            // MPS limits would apply only to the first GPU.
            Some(Ok(_)) if spec.features.gpus.len() != 1 => {
                let problem = "it must be assigned exactly one GPU".into();
                return Err(ValidationError::GpuShare { container, problem });
            }
            _ => {}
        }
        let linked = spec.links.iter().map(|link| &link.container);
        let mut sources = spec.volumes_from.iter().map(|from| &from.container).chain(linked);
        if let Some(missing) = sources.find(|name| self.index_of(name).is_none()) {
            return Err(ValidationError::UnknownSource { container, missing: missing.clone() });
        }
        for dependency in &spec.dependencies {
            let target = dependency.container.clone();
            match self.index_of(&target) {
                None => {
                    return Err(ValidationError::UnknownDependency { container, missing: target });
                }
                Some(other)
                    if dependency.condition == Condition::Healthy
                        && !self.containers[other].has_health_check =>
                {
                    return Err(ValidationError::NoHealthCheck { container, target });
                }
                Some(_) => {}
            }
        }
        if let Some(mount) =
            spec.mounts.iter().find(|mount| !self.volumes.contains_key(&mount.volume))
        {
            return Err(ValidationError::UnknownVolume {
                container,
                missing: mount.volume.clone(),
            });
        }
        match (spec.memory_mib, self.memory_mib) {
            (Some(own), Some(task)) if own > task => {
                Err(ValidationError::MemoryAboveTask { container, own, task })
            }
            _ => Ok(()),
        }
    }

    /// Repeatedly removes containers with no remaining dependencies. Any that remain lead to a cycle.
    fn cycle(&self) -> Option<Vec<String>> {
        let mut left: Vec<usize> = (0..self.containers.len()).collect();
        let blocker = |index: usize, left: &[usize]| {
            let targets = self.containers[index]
                .dependencies
                .iter()
                .filter_map(|dependency| self.index_of(&dependency.container));
            targets.into_iter().find(|target| left.contains(target))
        };
        while let Some(free) = left.iter().position(|&index| blocker(index, &left).is_none()) {
            left.remove(free);
        }
        let mut path = vec![*left.first()?];
        loop {
            let next = blocker(*path.last()?, &left)?;
            let seen = path.iter().position(|&index| index == next);
            path.push(next);
            if let Some(start) = seen {
                return Some(
                    path[start..]
                        .iter()
                        .map(|&index| self.containers[index].name.clone())
                        .collect(),
                );
            }
        }
    }
}
