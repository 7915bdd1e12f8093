//! Decides which images may be removed, and in what order. No I/O.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::image_usage::{Use, Uses};
use crate::domain::config::Cleanup;
use crate::domain::task::{ImageRef, PAUSE_IMAGE, PROXY_IMAGE};
use crate::platform::docker::Image;

/// The agent's own images, and upstream's agent image, which a rollback needs.
const ALWAYS_KEPT: [&str; 3] = [PAUSE_IMAGE, PROXY_IMAGE, "amazon/amazon-ecs-agent:latest"];

pub struct ImageInventory {
    pub images: Vec<Image>,
    /// The ids of images that have a container.
    pub in_use: BTreeSet<String>,
    pub uses: Uses,
    /// The names that `ecsd pull` was given.
    pub requested: Vec<String>,
}

pub fn is_named(image: &Image, name: &str) -> bool {
    let mut own = image.tags.iter().chain(&image.repo_digests);
    image.id == name || own.any(|own| ImageRef::parse(own).is_same_as(ImageRef::parse(name)))
}

/// Whether a pull would restore the image under each of its tags, and tasks have used every one of them.
fn is_replaceable(image: &Image, used: &Use) -> bool {
    let can_be_pulled = |tag: &String| {
        let tag = ImageRef::parse(tag);
        tag.digest_among(&image.repo_digests).is_some()
            && used.names.iter().any(|name| ImageRef::parse(name).is_same_as(tag))
    };
    image.was_pulled && used.unpullable.is_empty() && image.tags.iter().all(can_be_pulled)
}

impl ImageInventory {
    /// Whether the settings allow removing the image. Only untracked cleanup removes irreplaceable ones.
    pub fn may_remove(&self, image: &Image, config: &Cleanup) -> bool {
        let mut kept = config.excluded.iter().map(String::as_str).chain(ALWAYS_KEPT);
        let is_replaceable =
            self.uses.get(&image.id).is_some_and(|used| is_replaceable(image, used));
        (is_replaceable || config.untracked.is_some())
            && !self.in_use.contains(&image.id)
            && !kept.any(|name| is_named(image, name))
    }

    /// The removable images that have reached the minimum age.
    pub fn due(&self, config: &Cleanup, now: Timestamp) -> Vec<&Image> {
        let is_older =
            |time: Timestamp, age: Duration| time.checked_add(age).is_ok_and(|due| due <= now);
        let mut due = self.removable(config);
        due.retain(|image| !self.requested.iter().any(|name| is_named(image, name)));
        due.retain(|image| match self.uses.get(&image.id) {
            Some(used) => is_older(used.first, config.minimum_age),
            None => config
                .untracked
                .is_some_and(|rule| is_older(image.created_at, rule.minimum_image_age)),
        });
        // Like upstream, remove the smallest untracked images first: they are the cheapest to pull again.
        due.sort_by_key(|image| self.uses.get(&image.id).map_or((1, image.size_bytes), |_| (0, 0)));
        due
    }

    /// Least recently used first, followed by images that no task has used, oldest first.
    pub fn removable(&self, config: &Cleanup) -> Vec<&Image> {
        let mut images: Vec<_> =
            self.images.iter().filter(|image| self.may_remove(image, config)).collect();
        images.sort_by_key(|image| {
            self.uses.get(&image.id).map_or((1, image.created_at), |used| (0, used.last))
        });
        images
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::config::{Config, Untracked};

    fn hour(hour: i64) -> Timestamp {
        Timestamp::from_second(hour * 3600).unwrap()
    }

    fn inventory() -> ImageInventory {
        let image = |(name, created, size_bytes): (&str, _, _)| Image {
            id: name.into(),
            tags: vec![format!("{name}:latest")],
            repo_digests: vec![format!("{name}@sha256:0")],
            was_pulled: true,
            created_at: hour(created),
            size_bytes,
            ..Default::default()
        };
        let tracked =
            [("recent", 1, 9), ("stale", 2, 3), ("young", 10, 10), ("busy", 0, 0), ("dear", 0, 0)];
        let used = |(name, first, last): (&str, _, _)| {
            (
                name.into(),
                Use {
                    names: [name.into()].into(),
                    first: hour(first),
                    last: hour(last),
                    ..Use::default()
                },
            )
        };
        let untracked = [("big", 0, 9), ("small", 1, 1), ("fresh", 10, 0)];
        ImageInventory {
            images: tracked
                .map(|(name, ..)| (name, 0, 5))
                .into_iter()
                .chain(untracked)
                .map(image)
                .collect(),
            in_use: ["busy".into()].into(),
            uses: tracked.map(used).into(),
            requested: Vec::new(),
        }
    }

    #[test]
    fn only_what_a_pull_would_bring_back_is_replaceable() {
        let strings = |all: &[&str]| all.iter().map(|&it| it.to_owned()).collect::<Vec<_>>();
        for (tags, digests, unpullable, expected) in [
            (&["app:1"][..], &["app@sha256:0"][..], &[][..], true),
            // Its tag has moved on.
            (&[], &["app@sha256:0"], &[], true),
            (&["app:1"], &[], &[], false),
            (&[], &[], &[], false),
            (&["app:1", "app:keep"], &["app@sha256:0"], &[], false),
            (&["app:1"], &["other@sha256:0"], &[], false),
            (&["app:1"], &["app@sha256:0"], &["app:1"], false),
        ] {
            let image = Image {
                tags: strings(tags),
                repo_digests: strings(digests),
                was_pulled: !digests.is_empty(),
                ..Default::default()
            };
            let unpullable = strings(unpullable).into_iter().collect();
            let used = Use { names: ["app:1".into()].into(), unpullable, ..Use::default() };
            assert_eq!(is_replaceable(&image, &used), expected, "{tags:?} {digests:?} {used:?}");
        }
    }

    #[test]
    fn age_protects_an_image_from_the_timer_but_not_from_a_short_disk() {
        let ids = |images: Vec<&Image>| {
            images.iter().map(|image| &*image.id).collect::<Vec<_>>().join(" ")
        };
        let (inventory, now) = (inventory(), hour(10));
        let mut config = Cleanup {
            excluded: vec!["docker.io/library/dear".into()],
            ..Config::default().cleanup
        };
        assert_eq!(ids(inventory.due(&config, now)), "stale recent");
        assert_eq!(ids(inventory.removable(&config)), "stale recent young");

        config.untracked =
            Some(Untracked { minimum_image_age: Duration::from_hours(1), containers_per_cycle: 5 });
        assert_eq!(ids(inventory.due(&config, now)), "stale recent small big");
        assert_eq!(ids(inventory.removable(&config)), "stale recent young big small fresh");
    }
}
