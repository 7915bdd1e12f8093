//! What goes wrong of its own accord, and when.

use std::time::Duration;

use super::containers::Place;
use super::scenario::pick;
use super::world::{Occasion, World};
use crate::task::ReportedStatus;
use crate::vault::Vault;

/// Seeds differ in how hard it blows, since a task that fails early never meets the later dangers.
pub fn begin(world: &mut World) {
    world.mishap_rate = pick(world, [1, 2, 5, 15]);
    let length = pick(world, [20_000, 60_000, 150_000]);
    for _ in 0..world.rng.usize(0..6) {
        let gust: fn(&mut World) = pick(
            world,
            [
                World::crash,
                World::restart_docker,
                reboot,
                fill_the_disk,
                remove_one,
                stop_one,
                stop_one,
            ],
        );
        world.within(0..length, gust);
    }
    world.after(Duration::from_millis(length), |world| {
        world.tell(format_args!("The storm is over"));
        (world.mishap_rate, world.agent.steps_to_crash) = (0, None);
    });
}

impl World {
    pub fn plan_next_crash(&mut self) {
        let most_steps = pick(self, [20, 60, 200, 600]);
        self.agent.steps_to_crash = (self.mishap_rate > 0).then(|| self.rng.u32(..most_steps));
    }
}

fn reboot(world: &mut World) {
    world.tell(format_args!("The host reboots"));
    world.count(Occasion::Reboot);
    world.crash();
    world.agent.vault = Vault::default();
    world.stop_docker(false);
}

/// Stopped tasks are then cleaned up at once.
fn fill_the_disk(world: &mut World) {
    if let Some(process) = &world.agent.process {
        process.hub.disk.send_modify(|disk| disk.wants_room = true);
    }
}

/// As `docker rm -f` does. A container that nobody has heard of could not be missed.
fn remove_one(world: &mut World) {
    let task = world.rng.usize(..world.tasks.len());
    let index = world.rng.usize(..world.tasks[task].containers.len());
    if world.docker.is_up() && world.tasks[task].ecs.status == Some(ReportedStatus::Running) {
        world.remove_by_force(Place { task, index });
    }
}

fn stop_one(world: &mut World) {
    let task = world.rng.usize(..world.tasks.len());
    world.ask_to_stop(task);
}
