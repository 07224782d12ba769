//! `queue`.

use oxeye_testkit::TestServer;

use crate::support::*;

fn worker(shell: &Shell, options: &str, script: &str) -> Running {
    // The terminal of whoever runs the tests would deny the command a group of its own.
    let detach = if std::fs::File::open("/dev/tty").is_ok() { "setsid" } else { "env" };
    let mut command = shell.program(detach);
    command.arg(OXEYE).args(words(&format!("queue work q {options} -- sh -c")));
    Running::start(command.arg(script))
}

async fn status(shell: &Shell) -> String {
    shell.ok("queue status q").await.trim().into()
}

/// Prints its attempt, ignores SIGTERM, and leaves an orphan in a session of its own.
const STUBBORN_JOB: &str = "trap '' TERM; (setsid sleep 600 &); echo $OXEYE_JOB_ATTEMPT; sleep 600";

#[tokio::test]
async fn jobs_come_in_order_on_stdin_whether_or_not_it_is_read() {
    let (_server, shell) = stage(3).await;
    let id = shell.ok("queue push q $HOME;first").await;
    shell.feed("queue push q --std-in", b"\0second\n").await.succeeded();
    assert_eq!(
        shell.json("queue status q").await,
        [json!({"waiting": 2, "delayed": 0, "held": 0, "dead": 0})]
    );
    let ended = worker(&shell, "--until-empty", "echo $OXEYE_JOB_ID; cat").ended().await.quietly(0);
    assert!(
        ended.text().starts_with(&format!("{id}$HOME;first"))
            && ended.text().ends_with("\n\0second\n")
    );

    shell.feed("queue push q --std-in", vec![0; 1 << 20]).await.succeeded();
    shell.run("queue work q --until-empty -- true").await.quietly(0);
    assert_eq!(status(&shell).await, "0 waiting, 0 delayed, 0 held, 0 dead");
    shell.run("queue push q").await.failed(2, "give VALUE or --std-in");
    shell.feed("queue push q --std-in", vec![0; (16 << 20) + 1]).await.failed(1, "over 16 MiB");
}

#[tokio::test]
async fn a_failing_job_is_retried_and_then_dead_and_a_missing_command_takes_none() {
    let (_server, shell) = stage(1).await;
    let id = shell.json("queue push q bad").await.remove(0)["id"].take();
    shell.ok("queue push q good").await;
    shell.run("queue work q -- missing-command").await.failed(127, "cannot run missing-command");
    shell.run("queue work q -- /").await.failed(126, "cannot run /");

    let script = "job=$(cat); echo $job $OXEYE_JOB_ATTEMPT; test $job = good";
    let ended = worker(&shell, "--until-empty --max-attempts 2", script).ended().await;
    let mut lines: Vec<_> =
        ended.succeeded().told("is a dead letter").text().lines().map(String::from).collect();
    lines.sort();
    assert_eq!(lines, ["bad 1", "bad 2", "good 1"]);
    let letter = [json!({"id": id, "attempts": 2, "value": "bad"})];
    assert_eq!(shell.json("queue dead q --requeue").await, letter);
    assert_eq!(status(&shell).await, "1 waiting, 0 delayed, 0 held, 0 dead");
    shell.run("queue work q --until-empty --max-attempts 1 -- false").await.succeeded();
    shell.ok("queue dead q --discard").await;
    assert_eq!(status(&shell).await, "0 waiting, 0 delayed, 0 held, 0 dead");
}

#[tokio::test]
async fn a_signal_stops_the_command_and_frees_its_job_at_once() {
    let (_server, shell) = stage(1).await;
    let mut first = worker(&shell, "--session-timeout 5m", "sleep 600 & echo up; wait");
    shell.ok("queue push q job").await;
    first.line().await;
    assert_eq!(status(&shell).await, "0 waiting, 0 delayed, 1 held, 0 dead");
    let mut second = worker(&shell, "--until-empty", "echo $OXEYE_JOB_ATTEMPT; sleep 600");
    first.stop(Signal::TERM).await.quietly(0);
    assert_eq!(second.line().await, "2");
    second.stop(Signal::TERM).await.quietly(143);
    assert_eq!(status(&shell).await, "1 waiting, 0 delayed, 0 held, 0 dead");
}

#[tokio::test]
async fn a_lost_job_and_a_killed_worker_leave_no_process_and_the_job_is_done_again() {
    let server = TestServer::builder().embedded().start().await.unwrap();
    let shell = Shell::at(server.address());
    shell.ok("queue push q job").await;
    let mut doomed =
        worker(&shell, "--session-timeout 4s --kill-after 200ms -l error", STUBBORN_JOB);
    assert_eq!(doomed.line().await, "1");
    assert_eq!(server.store().expire_sessions(), 1);
    assert_eq!(doomed.line().await, "2");
    // The output ends only when every process that has it is gone.
    doomed.stop(Signal::KILL).await.told("was lost");
    let ended = worker(&shell, "--until-empty", "echo $OXEYE_JOB_ATTEMPT").ended().await;
    assert_eq!(ended.quietly(0).text(), "3\n");
}

#[tokio::test]
async fn a_queue_survives_export_and_import_into_other_shards() {
    let ((source, _), (_target, shell)) = (stage(2).await, stage(7).await);
    let (_proxy, old) = as_oxia(&source);
    let queue = old.client().await.queue("q").max_attempts(2);
    for value in ["done", "dead", "held", "delayed", "waiting"] {
        queue.push(value).await.unwrap();
    }
    queue.take().await.unwrap().ack().await.unwrap();
    queue
        .clone()
        .max_attempts(1)
        .take()
        .await
        .unwrap()
        .give_back(Default::default())
        .await
        .unwrap();
    let _held = queue.take().await.unwrap();
    queue.take().await.unwrap().give_back(std::time::Duration::from_millis(500)).await.unwrap();

    shell.feed("import", old.ok("export").await).await.succeeded();
    shell.ok("queue push q new").await;
    let ended = worker(&shell, "--until-empty", "echo $(cat) $OXEYE_JOB_ATTEMPT").ended().await;
    let mut lines: Vec<_> = ended.quietly(0).text().lines().map(String::from).collect();
    lines.remove(lines.iter().position(|line| line == "delayed 2").unwrap());
    assert_eq!(lines, ["held 2", "waiting 1", "new 1"]);
    assert_eq!(shell.json("queue dead q").await[0]["value"], "dead");
}
