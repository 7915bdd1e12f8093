//! One fake for all features: it holds resources for a task, takes time, and may fail.

use std::net::Ipv4Addr;

use async_trait::async_trait;

use super::agent::SimBackend;
use super::containers::Slot;
use super::scenario::Poison;
use super::world::World;
use crate::domain::task::{ContainerRequest, RequiredCapability, Status, Step, Task, TaskSpec};
use crate::features::{Feature, FeatureError, TaskHandle};

#[derive(Debug, Default, PartialEq)]
pub struct Resources {
    /// From `prepare` to `clean_up`.
    pub cgroup: bool,
    /// From `while_task_starts`, `configure_container` or `before_start` to `after_containers_stop`.
    pub mount: bool,
    /// A mount helper outlives a hook that is cancelled, and fails once this has been removed.
    pub mount_point: bool,
}

enum Failure {
    Never,
    EndsTheTask,
    IsHarmless,
}

impl SimBackend {
    /// Hooks run inside the agent, so unlike a Docker call, a crash cancels them.
    async fn hook<T: Default + Send + 'static>(
        &self,
        task: &Task,
        (poison, failure): (Option<Poison>, Failure),
        work: impl FnOnce(&mut World, usize) + Send + 'static,
    ) -> Result<T, FeatureError> {
        self.call(move |world, answer| {
            let (task, generation) = (world.task(&task.spec.arn), world.agent.generation);
            if poison.is_some() && poison == world.tasks[task].poison {
                return world.abort();
            }
            let max_ms = if world.should_fail() { 10_000 } else { 50 };
            world.within(0..max_ms, move |world| {
                if world.agent.process.is_none() || world.agent.generation != generation {
                    return;
                }
                if matches!(failure, Failure::Never) || !world.should_fail() {
                    work(world, task);
                    return answer.send(Ok(T::default()));
                }
                if matches!(failure, Failure::EndsTheTask) {
                    world.tasks[task].may_stop = true;
                }
                answer.send(Err("injected failure".into()));
            });
        })
        .await
    }
}

#[async_trait]
impl Feature for SimBackend {
    fn provides(&self, capability: &RequiredCapability) -> bool {
        if *capability == RequiredCapability::AppMesh {
            self.world().abort();
        }
        true
    }

    fn must_prepare_for(&self, _: &TaskSpec, _: usize, step: Step) -> bool {
        !step.gets_image()
    }

    async fn prepare(&self, task: &Task) -> Result<(), FeatureError> {
        self.hook(task, (Some(Poison::Prepare), Failure::EndsTheTask), |world, task| {
            world.trace(format_args!("t{task} is prepared"));
            world.tasks[task].resources.cgroup = true;
        })
        .await
    }

    async fn while_task_starts(&self, task: &Task) {
        if task.spec.volumes.is_empty() || task.status >= Status::Running {
            return;
        }
        {
            let mut world = self.world();
            let task = world.task(&task.spec.arn);
            world.tasks[task].resources.mount_point = true;
        }
        let mount = |world: &mut World, task: usize| {
            let resources = &mut world.tasks[task].resources;
            resources.mount |= resources.mount_point;
        };
        let _: Result<(), _> = self.hook(task, (None, Failure::IsHarmless), mount).await;
    }

    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        _: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        self.before_start(task, index).await
    }

    async fn before_start(&self, task: &Task, index: usize) -> Result<(), FeatureError> {
        let mounts =
            !task.spec.volumes.is_empty() && !task.spec.containers[index].kind.is_internal();
        self.hook(
            task,
            (Some(Poison::ConfigureContainer), Failure::EndsTheTask),
            move |world, task| {
                world.tasks[task].resources.mount |= mounts;
            },
        )
        .await
    }

    async fn set_up_network(
        &self,
        task: &Task,
        index: usize,
    ) -> Result<Option<Ipv4Addr>, FeatureError> {
        self.hook(task, (None, Failure::EndsTheTask), move |world, task| {
            world[Slot { task, index }].has_network = true;
        })
        .await
    }

    async fn before_stop(&self, task: &Task, _: usize, _: &TaskHandle) -> Result<(), FeatureError> {
        self.hook(task, (Some(Poison::BeforeStop), Failure::IsHarmless), |_, _| {}).await
    }

    async fn after_containers_stop(&self, task: &Task) -> Result<(), FeatureError> {
        self.hook(task, (None, Failure::Never), |world, task| {
            super::invariants::on_stop_hooks(world, task);
            world.tasks[task].resources.mount = false;
            world.tasks[task].resources.mount_point = false;
        })
        .await
    }

    async fn clean_up(&self, task: &Task) -> Result<(), FeatureError> {
        self.hook(task, (Some(Poison::CleanUp), Failure::IsHarmless), |world, task| {
            world.tasks[task].resources.cgroup = false;
        })
        .await
    }
}
