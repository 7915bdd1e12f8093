//! Data fetched for tasks. It is kept only in memory, and is fetched again after a restart.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::OnceCell;

use crate::domain::task::TaskArn;

type Fetch<T, E> = Arc<OnceCell<Result<Arc<T>, Arc<E>>>>;
type Fetches<K, T, E> = BTreeMap<(TaskArn, K), Fetch<T, E>>;

pub struct TaskCache<K, T, E>(Mutex<Fetches<K, T, E>>);

impl<K: Ord + Clone, T, E> TaskCache<K, T, E> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// Callers that overlap share one fetch, and its error. A later caller fetches again after an error.
    pub async fn get_or_fetch(
        &self,
        task: &TaskArn,
        key: K,
        fetch: impl Future<Output = Result<T, E>>,
    ) -> Result<Arc<T>, Arc<E>> {
        let cell = {
            let mut fetches = self.lock();
            let cell = fetches.entry((task.clone(), key)).or_default();
            if let Some(Err(_)) = cell.get() {
                *cell = Fetch::default();
            }
            cell.clone()
        };
        cell.get_or_init(|| async { fetch.await.map(Arc::new).map_err(Arc::new) }).await.clone()
    }

    pub fn get(&self, task: &TaskArn, key: K) -> Option<Arc<T>> {
        self.lock().get(&(task.clone(), key))?.get()?.clone().ok()
    }

    pub fn forget(&self, task: &TaskArn) {
        self.lock().retain(|(owner, _), _| owner != task);
    }

    fn lock(&self) -> MutexGuard<'_, Fetches<K, T, E>> {
        self.0.lock().expect("panics abort")
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn overlapping_callers_share_an_error_and_only_a_value_is_kept() {
        let (cache, task, calls) =
            (TaskCache::new(), TaskArn::parse("task/a").unwrap(), Cell::new(0));
        let get = |result: Result<u8, ()>| {
            let calls = &calls;
            cache.get_or_fetch(&task, (), async move {
                calls.update(|count| count + 1);
                tokio::task::yield_now().await;
                result
            })
        };
        let (first, second) = tokio::join!(biased; get(Err(())), get(Ok(1)));
        assert_eq!((first.is_err(), second.is_err(), calls.get()), (true, true, 1));
        assert_eq!((get(Ok(2)).await, get(Ok(3)).await), (Ok(2.into()), Ok(2.into())));
        cache.forget(&task);
        assert_eq!(cache.get(&task, ()), None);
    }
}
