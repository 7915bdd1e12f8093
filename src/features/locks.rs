//! One async lock for each key. A lock and its value last only while somebody holds or awaits it.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, OwnedMutexGuard};

#[derive(Default)]
pub struct Locks<K, T = ()>(std::sync::Mutex<HashMap<K, Weak<Mutex<T>>>>);

impl<K: Eq + Hash, T: Default> Locks<K, T> {
    pub async fn hold(&self, key: K) -> OwnedMutexGuard<T> {
        let lock = {
            let mut locks = self.0.lock().expect("panics abort");
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(key, Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}
