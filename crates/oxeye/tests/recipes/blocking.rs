//! The recipes, without a runtime.

use oxeye::blocking::{Client, Wait};
use oxeye::{ErrorKind, LiveEvent};
use oxeye_testkit::TestServer;

use crate::support::{millis, seconds};

fn with_client(test: impl FnOnce(&Client, &TestServer)) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let server = runtime.block_on(TestServer::builder().embedded().start()).unwrap();
    let client = Client::connect(server.address()).unwrap();
    test(&client, &server);
    client.close().unwrap();
}

#[test]
fn a_queue_updates_and_live_values_block() {
    with_client(|client, _| {
        let queue = client.queue("q").max_attempts(1);
        assert!(queue.take_within(millis(10)).unwrap().is_none());
        let id = queue.push("job").unwrap();
        queue.take().unwrap().give_back(millis(0)).unwrap();
        assert_eq!(queue.requeue(&queue.dead_letters(1).unwrap()[0]).unwrap(), id);
        queue.take_unless_empty().unwrap().unwrap().ack().unwrap();
        assert_eq!(queue.len().unwrap(), 0);

        let limit = client.watch_json::<u32>("/n").unwrap();
        assert_eq!(client.counter("/n").add(2).unwrap(), 2);
        assert!(
            matches!(limit.try_next().unwrap(), Some(LiveEvent::Set { value, .. }) if *value == 2)
        );
        assert_eq!(
            client.update_json("/n", |old: Option<u32>| old.unwrap() * 3).wait().unwrap(),
            6
        );
        assert_eq!(client.mirror_json::<u32>("/n").unwrap().get("/n").unwrap(), Some(6.into()));
        assert_eq!(client.delete_prefix("/n").unwrap(), 1);

        let registration = client.register_if_absent("/s", "1").unwrap();
        registration.update("2").unwrap();
        assert_eq!(client.get("/s").wait().unwrap().unwrap().value, "2");
        registration.close().unwrap();
    });
}

#[test]
fn a_blocking_job_that_loses_the_lead_runs_again() {
    with_client(|client, server| {
        let mut terms = 0;
        let output = client.handle(client.election("e")).lead("a", |lead| {
            terms += 1;
            if terms == 1 {
                server.store().expire_sessions();
                assert!(lead.lost_within(seconds(90)).unwrap().is_some());
            }
            lead.put("/state", "mine").map_err(|error| error.kind()).map(|_| terms)
        });
        assert_eq!(output.unwrap(), Ok::<_, ErrorKind>(2));
    });
}
