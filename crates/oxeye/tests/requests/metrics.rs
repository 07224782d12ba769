//! Metrics and spans.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::data::{AggregatedMetrics, MetricData, ResourceMetrics};
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::metrics::{SdkMeterProvider, Temporality};
use oxeye::Client;
use oxeye_testkit::{Code, Method, Network, Split, simulate};
use tokio::time::sleep;

use crate::common::{Trace, append};
use crate::support::{Stage, millis, seconds};

/// A series, as its name and its attributes, with its sum and, for a histogram, its count.
type Point = (Vec<String>, f64, u64);

#[derive(Clone, Default)]
struct Exporter(Arc<Mutex<Vec<Point>>>);

impl PushMetricExporter for Exporter {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        let mut points = Vec::new();
        for metric in metrics.scope_metrics().flat_map(|scope| scope.metrics()) {
            let mut add = |attributes: &mut dyn Iterator<Item = &KeyValue>, sum, count| {
                let words = attributes.map(|pair| format!("{}={}", pair.key, pair.value));
                points.push((words.chain([metric.name().into()]).collect(), sum, count));
            };
            match metric.data() {
                AggregatedMetrics::F64(MetricData::Histogram(data)) => {
                    data.data_points().for_each(|p| add(&mut p.attributes(), p.sum(), p.count()));
                }
                AggregatedMetrics::U64(MetricData::Sum(data)) => {
                    data.data_points().for_each(|p| add(&mut p.attributes(), p.value() as f64, 0));
                }
                AggregatedMetrics::I64(MetricData::Sum(data)) => {
                    data.data_points().for_each(|p| add(&mut p.attributes(), p.value() as f64, 0));
                }
                other => panic!("{other:?}"),
            }
        }
        *self.0.lock().unwrap() = points;
        Ok(())
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }

    fn temporality(&self) -> Temporality {
        Temporality::Cumulative
    }
}

struct Meters(SdkMeterProvider, Exporter);

impl Meters {
    async fn start(network: &Network) -> (Self, Stage, Client) {
        let exporter = Exporter::default();
        let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
        let stage = Stage::start(network, 2).await;
        let client = stage.builder().meter_provider(&provider).connect().await.unwrap();
        (Self(provider, exporter), stage, client)
    }

    /// The totals of the series that have every word of `query` as their name or an attribute.
    fn totals(&self, query: &str) -> (f64, u64) {
        self.0.force_flush().unwrap();
        let wanted: Vec<_> =
            query.split(' ').chain(["namespace=default"]).map(String::from).collect();
        let points = self.1.0.lock().unwrap();
        let points = points.iter().filter(|(words, ..)| wanted.iter().all(|w| words.contains(w)));
        points.fold((0.0, 0), |(sum, count), point| (sum + point.1, count + point.2))
    }

    fn sum(&self, query: &str) -> i64 {
        self.totals(query).0 as i64
    }

    fn count(&self, query: &str) -> u64 {
        self.totals(query).1
    }
}

#[test]
fn each_operation_is_counted_once_with_its_outcome_and_duration() {
    simulate(0, async |network| {
        let (meters, stage, client) = Meters::start(&network).await;
        stage.proxy.calls(Method::WriteStream).delay(seconds(2));
        let put = client.put("/a", "1").send().await.unwrap();
        assert_eq!(meters.sum("oxeye.operations.pending operation=put"), 1);
        put.await.unwrap();
        assert_eq!(meters.sum("oxeye.operation.duration operation=put"), 2);
        client.put("/a", "2").if_absent().await.unwrap_err();
        client.put("__oxia/a", "").await.unwrap_err();
        drop(client.put("/a", "3").into_future());
        client.get("/a").await.unwrap();
        client.get("/b").floor().await.unwrap();
        client.list().collect().await.unwrap();
        client.range_scan().shard(9).await.unwrap_err();
        client.delete("/a").await.unwrap();
        client.delete_range("/a", "/b").await.unwrap();

        for (operation, outcome, count) in [
            ("put", "ok", 1),
            ("put", "conflict", 1),
            ("put", "invalid_argument", 1),
            ("put", "cancelled", 1),
            ("get", "ok", 2),
            ("list", "ok", 1),
            ("range_scan", "shard_not_found", 1),
            ("delete", "ok", 1),
            ("delete_range", "ok", 1),
        ] {
            let query = format!("oxeye.operation.duration operation={operation} outcome={outcome}");
            assert_eq!(meters.count(&query), count, "{query}");
        }
        assert_eq!(meters.count("oxeye.operation.duration"), 10);
        assert_eq!(meters.sum("oxeye.operations.pending"), 0);
    });
}

#[test]
fn batches_retries_and_sessions_are_counted() {
    simulate(0, async |network| {
        let (meters, stage, client) = Meters::start(&network).await;
        let puts = [(); 3].map(|()| client.put("/a", vec![0; 1000]).ephemeral().into_future());
        futures_util::future::try_join_all(puts).await.unwrap();
        assert_eq!(meters.totals("oxeye.batch.operations type=write"), (3.0, 1));
        assert!((3000..3500).contains(&meters.sum("oxeye.batch.size type=write")));
        assert_eq!(meters.count("oxeye.batch.duration type=write outcome=ok"), 1);

        stage.proxy.calls(Method::Read).times(2).refuse(Code::Unavailable);
        client.get("/a").await.unwrap();
        assert_eq!(meters.sum("oxeye.retries error=unavailable"), 2);
        assert_eq!(meters.count("oxeye.batch.duration type=read outcome=unavailable"), 2);

        let sessions =
            || ["open", "lost"].map(|name| meters.sum(&format!("oxeye.sessions.{name}")));
        assert_eq!(sessions(), [1, 0]);
        stage.server.store().expire_sessions();
        sleep(seconds(2)).await;
        assert_eq!(sessions(), [0, 1]);
        client.session("/a").await.unwrap();
        client.close().await;
        assert_eq!(sessions(), [0, 1]);
    });
}

#[test]
fn the_health_of_subscriptions_is_exported_for_as_long_as_they_live() {
    simulate(0, async |network| {
        let (meters, stage, client) = Meters::start(&network).await;
        let shards = |words| meters.sum(&format!("oxeye.subscription.shards {words}"));
        let mut events = client.notifications().await.unwrap();
        let updates = client.sequence_updates("/q", "q").await.unwrap();
        append(&client, "").await.unwrap();
        events.try_next().await.unwrap();
        assert_eq!(meters.sum("oxeye.notifications.events"), 1);
        sleep(seconds(601)).await;
        for (words, count) in [
            ("subscription=notifications", 2),
            ("subscription=sequence_updates", 1),
            ("subscription=assignments", 1),
        ] {
            assert_eq!(meters.sum(&format!("oxeye.subscription.shards state=live {words}")), count);
            assert!(meters.sum(&format!("oxeye.subscription.renewals {words}")) >= count);
        }
        drop(updates);

        let fault = stage.proxy.calls(Method::GetNotifications).shard(1).cut(Code::Unavailable);
        events.watch_status().wait_for(|status| !status.is_healthy()).await.unwrap();
        assert_eq!([shards("state=unhealthy shard=1"), shards("state=live")], [1, 2]);
        assert!(meters.sum("oxeye.subscription.failures shard=1") > 1);
        fault.lift();

        stage.server.split(0, Split::Idle);
        while !matches!(events.try_next().await.unwrap(), Some(oxeye::Event::Gap { .. })) {}
        assert_eq!([shards("shard=0"), shards("subscription=notifications")], [0, 3]);
        assert_eq!(meters.sum("oxeye.notifications.gaps"), 1);
        client.close().await;
        assert_eq!(meters.sum("oxeye.subscription.shards"), 0);
    });
}

#[test]
fn there_is_a_span_for_each_batch_call_scan_and_session_but_none_for_an_operation() {
    simulate(0, async |network| {
        let (trace, stage) = (Trace::capture(), Stage::start(&network, 1).await);
        let client = stage.client().await;
        let puts = [(); 100].map(|()| client.put("/a", "").ephemeral().into_future());
        futures_util::future::try_join_all(puts).await.unwrap();
        client.list().collect().await.unwrap();
        client.close().await;
        sleep(millis(1)).await;

        let text = trace.text();
        let ours: Vec<_> = text.lines().filter(|line| line.contains(": oxeye::")).collect();
        for span in [
            r#"batch{kind="write" shard=0 operations=100"#,
            r#"scan{operation="list"}:call{method=List"#,
            "session{shard=0 id=0}:call{method=CloseSession",
        ] {
            assert!(ours.iter().any(|line| line.contains(span)), "{span} in {ours:#?}");
        }
        assert!(ours.len() < 30, "{ours:#?}");
    });
}

#[test]
fn a_get_with_an_unknown_status_counts_as_failed() {
    use oxeye_testkit::internal::CallsExt;
    use oxeye_testkit::internal::proto::messages::ReadResponse;

    simulate(0, async |network| {
        let (meters, stage, client) = Meters::start(&network).await;
        stage.proxy.calls(Method::Read).rewrite(|mut reply: ReadResponse| {
            reply.gets[0].status = 77;
            vec![reply]
        });
        client.get("/a").await.unwrap_err();
        let gets =
            |outcome| meters.totals(&format!("oxeye.operation.duration outcome={outcome}")).1;
        assert_eq!([gets("ok"), gets("server")], [0, 1]);
    });
}
