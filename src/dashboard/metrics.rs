//! `/metrics`, in Prometheus's text format. Labels hold only the configuration's own names and fixed words, so there is
//! no row data in it, and the number of series does not grow with the tables.

use afterimage_core::Timestamp;
use afterimage_engine::{Conflicts, DestinationStatus, SourceStatus, State, SyncPointStatus};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, Result, TextEncoder};

use super::health::{self, tables_of};
use super::monitor::Reading;

/// One scrape's series. A name that ends in `_total` is a counter.
#[derive(Default)]
struct Metrics(Registry);

impl Metrics {
    fn add<const N: usize>(
        &self,
        (name, help): (&str, &str),
        labels: [&str; N],
        series: impl IntoIterator<Item = ([String; N], f64)>,
    ) -> Result<()> {
        let (options, mut series) = (Opts::new(name, help).namespace("afterimage"), series.into_iter());
        if name.ends_with("_total") {
            let counters = CounterVec::new(options, &labels)?;
            series.try_for_each(|(values, count)| {
                counters.get_metric_with_label_values(&values).map(|c| c.inc_by(count))
            })?;
            return self.0.register(Box::new(counters));
        }
        let gauges = GaugeVec::new(options, &labels)?;
        series.try_for_each(|(values, value)| gauges.get_metric_with_label_values(&values).map(|g| g.set(value)))?;
        self.0.register(Box::new(gauges))
    }
}

fn flag(is_set: bool) -> Option<f64> {
    Some(is_set.into())
}

fn unix_seconds(time: Option<Timestamp>) -> Option<f64> {
    time.map(|time| time.0 as f64 / 1e6)
}

pub fn render(reading: &Reading) -> Result<String> {
    let metrics = Metrics::default();
    metrics.add(("build_info", "Always 1."), ["version"], [([env!("CARGO_PKG_VERSION").into()], 1.0)])?;
    metrics.add(
        ("healthy", "1 if /healthz finds no problem."),
        [],
        [([], health::problems(reading).is_empty().into())],
    )?;
    add_sources(&metrics, reading)?;
    add_destinations(&metrics, reading)?;
    add_tables(&metrics, reading)?;
    add_sync_points(&metrics, reading)?;
    TextEncoder::new().encode_to_string(&metrics.0.gather())
}

fn add_sources(metrics: &Metrics, reading: &Reading) -> Result<()> {
    let add = |name, help, value: &dyn Fn(&SourceStatus) -> Option<f64>| {
        let series = reading.status.sources.iter().filter_map(|one| Some(([one.name.clone()], value(one)?)));
        metrics.add((name, help), ["source"], series)
    };
    let of_log = |one: &SourceStatus, bytes: u64| (one.log_max_bytes > 0).then_some(bytes as f64);
    add("source_up", "1 if capture has no error and the source answers.", &|one| {
        flag(one.error.is_none() && !health::is_silent(reading, one))
    })?;
    add("source_errors_total", "Failed attempts to capture.", &|one| Some(one.errors as f64))?;
    add("source_changes_total", "Changes captured.", &|one| Some(one.changes as f64))?;
    add("source_lag_seconds", "How long the latest commits waited at the source to be captured.", &|one| {
        Some(reading.trends.capture_lag_seconds(one))
    })?;
    add("source_last_commit_timestamp_seconds", "Commit time of the last captured transaction.", &|one| {
        unix_seconds(one.last_commit_time)
    })?;
    add("source_retained_wal_bytes", "WAL that the source keeps for this replication.", &|one| {
        reading.retained_bytes(&one.name).map(|bytes| bytes as f64)
    })?;
    add("log_size_bytes", "Size of the log on disk.", &|one| of_log(one, one.log_bytes))?;
    add("log_max_size_bytes", "The log's max_size.", &|one| of_log(one, one.log_max_bytes))?;
    add("log_full", "1 while capture is paused because the log is full.", &|one| flag(one.log_full))?;
    add("log_first_commit_timestamp_seconds", "Commit time of the oldest transaction in the log.", &|one| {
        unix_seconds(one.first_commit_time)
    })
}

fn add_destinations(metrics: &Metrics, reading: &Reading) -> Result<()> {
    let status = &*reading.status;
    let add = |name, help, value: &dyn Fn(&DestinationStatus) -> Option<f64>| {
        let series =
            status.destinations.iter().filter_map(|one| Some(([one.source.clone(), one.name.clone()], value(one)?)));
        metrics.add((name, help), ["source", "destination"], series)
    };
    add("destination_up", "1 if apply has no error.", &|one| flag(one.error.is_none()))?;
    add("destination_paused", "1 if it is paused.", &|one| flag(one.paused))?;
    add("destination_stalled", "1 if work has waited too long with nothing moving.", &|one| {
        flag(reading.trends.stalled_seconds(one).is_some())
    })?;
    add("destination_errors_total", "Failed attempts to apply.", &|one| Some(one.errors as f64))?;
    add("destination_changes_total", "Changes applied.", &|one| Some(one.changes as f64))?;
    add("destination_lag_seconds", "Age of the oldest logged transaction that is not applied.", &|one| {
        Some(one.lag_seconds)
    })?;
    add("destination_delay_seconds", "The lag that its delay setting asks for.", &|one| Some(one.delay_seconds))?;
    add("destination_last_commit_timestamp_seconds", "Commit time of the last applied transaction.", &|one| {
        unix_seconds(one.last_commit_time)
    })?;
    add("failed_objects", "Definitions, sequences, large objects and files that could not be applied.", &|one| {
        Some(one.failed_objects as f64)
    })?;
    add("held_tables", "Tables that wait for an operator: held, held-error or needs-recopy.", &|one| {
        Some(tables_of(status, one).filter(|table| table.state.is_held()).count() as f64)
    })
}

fn add_sync_points(metrics: &Metrics, reading: &Reading) -> Result<()> {
    let add = |name, help, value: &dyn Fn(&SyncPointStatus) -> Option<f64>| {
        let series = reading.status.sync_points.iter().filter_map(|one| Some(([one.destination.clone()], value(one)?)));
        metrics.add((name, help), ["destination"], series)
    };
    add("sync_point_timestamp_seconds", "Time of the last whole point.", &|one| unix_seconds(one.last_commit_time))?;
    add("sync_point_waiting_seconds", "How long an event has been awaited from some sources.", &|one| {
        Some(one.waiting_seconds)
    })
}

fn add_tables(metrics: &Metrics, reading: &Reading) -> Result<()> {
    let (mut states, mut conflicts) = (Vec::new(), Vec::new());
    for route in &reading.status.destinations {
        let labels = |last: String| [route.source.clone(), route.name.clone(), last];
        let tables = || tables_of(&reading.status, route);
        let count = |state| tables().filter(|table| table.state == state).count() as f64;
        states.extend(State::ALL.map(|state| (labels(state.to_string()), count(state))));
        let mut add = |outcome: &str, count: fn(Conflicts) -> u64| {
            conflicts.push((labels(outcome.into()), tables().map(|table| count(table.conflicts)).sum::<u64>() as f64))
        };
        add("held", |counts| counts.held);
        add("overwritten", |counts| counts.overwritten);
        add("skipped", |counts| counts.skipped);
        add("recopied", |counts| counts.recopied);
    }
    metrics.add(("tables", "Tables in each state."), ["source", "destination", "state"], states)?;
    metrics.add(
        ("conflicts_total", "Conflicts, by what came of them."),
        ["source", "destination", "outcome"],
        conflicts,
    )
}
