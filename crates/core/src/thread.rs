//! Joining threads.

/// What a thread gave. If it panicked, so does the caller.
pub fn joined<T>(result: std::thread::Result<T>) -> T {
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
