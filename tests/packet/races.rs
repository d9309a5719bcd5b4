//! Makes each compare-and-swap lose, by letting a rival act just before it, as another CPU could.

use crate::{
    bench::*,
    direct,
    nat::{self, Connection, stranger, syn_from},
};
use maglev_lb::kernel::Maps;
use maglev_packet::state::{
    Arrays, Map, Row, backend::BackendId, history::Histories, in_use, nat as sessions, probes,
    recent,
};
use maglev_testkit::{lab::Family::V4, packets::*};
use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    panic::Location,
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicU64},
};

/// The places in the source at which an exchange has lost.
type Losses = RefCell<BTreeSet<(PathBuf, u32)>>;

/// The bench's arrays, as a CPU sees them that `rival` keeps overtaking.
struct Overtaken<'a> {
    maps: Arc<Maps>,
    /// The rival acts before each exchange whose number, from 0, is among these.
    turns: &'a [usize],
    exchanges: Cell<usize>,
    rival: RefCell<&'a mut dyn FnMut()>,
    losses: &'a Losses,
}

impl Arrays for Overtaken<'_> {
    #[track_caller]
    fn exchange(&self, word: &AtomicU64, old: u64, new: u64) -> bool {
        if self.turns.contains(&self.exchanges.replace(self.exchanges.get() + 1)) {
            self.rival.borrow_mut()();
        }
        let (won, caller) = (self.maps.exchange(word, old, new), Location::caller());
        self.losses.borrow_mut().extend((!won).then(|| (caller.file().into(), caller.line())));
        won
    }

    fn row<const WORDS: usize>(&self, map: Map, index: u32) -> Option<&Row<WORDS>> {
        self.maps.row(map, index)
    }

    fn rows(&self, map: Map) -> u32 {
        self.maps.rows(map)
    }

    fn now(&self) -> u32 {
        self.maps.now()
    }

    fn cpu(&self) -> u32 {
        0
    }

    fn set_bits(&self, word: &AtomicU64, bits: u64) {
        self.maps.set_bits(word, bits);
    }

    fn repeat<F: FnMut() -> bool>(&self, limit: u32, step: &mut F) {
        self.maps.repeat(limit, step);
    }
}

#[derive(Default)]
struct Races(Losses);

impl Races {
    /// Does `work`, with `rival` acting on the bench at each of the `turns`.
    fn run<T>(
        &self,
        bench: &mut Bench,
        turns: &[usize],
        mut rival: impl FnMut(&mut Bench),
        work: impl FnOnce(&Overtaken) -> T,
    ) -> T {
        let maps = bench.path.maps.clone();
        let rival: &mut dyn FnMut() = &mut || rival(bench);
        work(&Overtaken {
            maps,
            turns,
            exchanges: Cell::new(0),
            rival: RefCell::new(rival),
            losses: &self.0,
        })
    }

    /// Returns what `packet` is sent on as, if it is.
    fn send(
        &self,
        bench: &mut Bench,
        turns: &[usize],
        packet: &Ip,
        rival: impl FnMut(&mut Bench),
    ) -> Option<Ip> {
        let frame = packet.frame(BALANCER, ROUTER, 0);
        match self.run(bench, turns, rival, |arrays| run_natively(arrays, &frame)) {
            Fate::Sent(frame) => Some(Ip::read(&frame)),
            _ => None,
        }
    }
}

fn tcp(flags: u8, sequence: u32) -> Ip {
    Ip::tcp(client(V4, 1), V4.service(), &Segment::new(flags, sequence, 1))
}

fn a_flow_whose_place_is_taken_is_recorded_in_another(races: &Races) {
    let mut bench = direct::bench(Place::Native, [0], "");
    bench.tcp(1, SYN, 0);
    races.send(&mut bench, &[0], &tcp(ACK, 1), |bench| bench.flood(ACK, 0..6000)).unwrap();
    bench.reload(&direct::pool([1], ""));
    bench.wait(1000);
    assert_eq!(bench.tcp(1, ACK, 1), 0);
}

fn a_moved_flow_keeps_its_entry_and_its_slots_mark(races: &Races) {
    for turn in 0..2 {
        let mut bench = direct::bench(Place::Native, [0], "");
        bench.tcp(1, SYN, 0);
        bench.tcp(1, ACK, 1);
        bench.reload(&direct::pool([1], ""));
        bench.wait(3000);
        let rival = |bench: &mut Bench| (bench.wait(100), bench.tcp(1, ACK, 1)).0;
        assert_eq!(
            races.send(&mut bench, &[turn], &tcp(ACK, 1), rival).unwrap().to,
            V4.backend(0).ip()
        );
        bench.wait(3000);
        assert_eq!(bench.tcp(1, ACK, 1), 0);
        // Only the mark lets a new connection from that port replace the entry.
        assert_eq!((bench.tcp(1, SYN, 50), bench.tcp(1, ACK, 51)), (1, 1));
    }
}

fn the_daemons_sweeps_clear_nothing_that_has_just_been_written(races: &Races) {
    let mut bench = direct::bench(Place::Native, [0], "");
    let words = [0, 0].map(AtomicU64::new);
    let history = Histories::new(&words, 1);
    history.moving(0, BackendId::FIRST, 100, 10);
    let rival = |_: &mut Bench| history.moving(0, BackendId::FIRST, 200, 10);
    races.run(&mut bench, &[0], rival, |arrays| history.age(arrays, 200));
    assert!(history.any_is_marked(200));

    bench.tcp(1, SYN, 0);
    bench.wait(2 * recent::SPAN);
    let rival = |bench: &mut Bench| _ = bench.tcp(1, SYN, 0);
    races.run(&mut bench, &[0], rival, |arrays| {
        recent::sweep(arrays, arrays.maps.words(Map::Recent))
    });
    bench.reload(&direct::pool([1], ""));
    assert_eq!(bench.tcp(1, SYN, 0), 0, "the resent SYN follows the first");

    // Row 0 gains a flow while its mark is being cleared, and so does the row beside it.
    let is_used = Cell::new(false);
    in_use::mark(&*bench.path.maps, Map::Flows, 0);
    for rows in [&[0][..], &[0, 1]] {
        is_used.set(false);
        let rival = |bench: &mut Bench| {
            is_used.set(true);
            rows.iter().for_each(|&row| in_use::mark(&*bench.path.maps, Map::Flows, row));
        };
        races.run(&mut bench, &[0], rival, |arrays| {
            in_use::visit_marked(arrays, Map::Flows, |_| is_used.get(), |_| {})
        });
        let mut marked = Vec::new();
        in_use::visit_marked(&*bench.path.maps, Map::Flows, |_| true, |row| marked.push(row));
        assert!(rows.iter().all(|row| marked.contains(row)), "{marked:?}");
    }
}

fn two_checks_cannot_register_one_port(races: &Races) {
    let mut bench = direct::bench(Place::Native, [0], "");
    let rival = |bench: &mut Bench| {
        assert!(probes::register(&*bench.path.maps, 9, 17, 53, BackendId::FIRST))
    };
    assert!(!races.run(&mut bench, &[0], rival, |arrays| probes::register(
        arrays,
        9,
        6,
        80,
        BackendId::FIRST
    )));
}

fn two_datagrams_get_different_fragment_ids(races: &Races) {
    let first = |n| Ip::udp(stranger(n), V4.service(), &[0; 2000]).fragments(7, 1200).remove(0);
    let (mut bench, mut ids) = (nat::bench(Place::Native, "protocol = 'udp'"), BTreeSet::new());
    // The first packets open the flows, so that the next ones exchange only the id.
    (0..4).for_each(|n| drop(bench.pass(&first(n % 2))));
    let ours = races
        .send(&mut bench, &[0, 1], &first(0), |bench| _ = ids.insert(bench.pass(&first(1)).label));
    assert!(ids.len() == 2 && !ids.contains(&ours.unwrap().label));
}

fn a_port_goes_to_one_flow_and_the_loser_searches_on(races: &Races) {
    let mut bench = nat::cramped(Place::Native, "");
    let mut all: Vec<_> = (0..30).map(|n| Connection::open(&mut bench, stranger(n), 0)).collect();
    let mut freed = None;
    let seen = races.send(&mut bench, &[0], &syn_from(100), |bench| {
        let [closed, kept] = [101, 102].map(|n| Connection::open(bench, stranger(n), 0));
        closed.close_from_client(bench);
        freed = Some(closed.source);
        all.push(kept);
    });
    assert_eq!(seen.map(|seen| seen.source()), freed);
    all.iter().for_each(|flow| flow.works(&mut bench));
}

fn a_cpu_that_stalls_while_it_opens_a_flow_joins_it_to_no_other(races: &Races) {
    let (mut bench, mut all) = (nat::cramped(Place::Native, ""), Vec::new());
    let seen = races.send(&mut bench, &[1], &syn_from(100), |bench| {
        bench.wait(100);
        all = nat::fill(bench);
    });
    assert!(seen.is_none());
    all.iter().for_each(|flow| flow.works(&mut bench));
}

fn a_flow_whose_place_in_the_index_is_taken_gets_another(races: &Races) {
    let mut bench = Bench::new(Place::Native, 1024, &nat::pool([0], ""));
    let rival =
        |bench: &mut Bench| (0..700).for_each(|n| _ = Connection::open(bench, stranger(n), 0));
    let seen = races.send(&mut bench, &[2], &syn_from(1000), rival).unwrap();
    assert_eq!(bench.pass(&syn_from(1000)).source(), seen.source());
}

fn a_change_of_phase_is_not_lost_to_a_new_deadline(races: &Races) {
    for turns in [&[0][..], &[0, 1]] {
        let mut bench = nat::bench(Place::Native, "");
        let flow =
            Connection::begin(&mut bench, stranger(0), V4.service(), &Segment::new(SYN, 0, 0));
        flow.answer(&mut bench, SYN | ACK, 0, 1);
        let resend = |bench: &mut Bench| (bench.wait(10), flow.answer(bench, SYN | ACK, 0, 1)).0;
        races
            .send(
                &mut bench,
                turns,
                &Ip::tcp(flow.client, flow.service, &flow.segment(ACK, 1, 1)),
                resend,
            )
            .unwrap();
        if turns.len() == 2 {
            // It has lost twice and given up. The client acknowledges the resent SYN-ACK.
            flow.ask(&mut bench, ACK, 1, 1);
        }
        bench.wait(1000);
        flow.works(&mut bench);
    }
}

fn a_session_that_has_moved_on_is_neither_ended_nor_set_back(races: &Races) {
    let mut bench = nat::bench(Place::Native, "");
    let flow = Connection::begin(&mut bench, stranger(0), V4.service(), &Segment::new(SYN, 0, 0));
    let maps = bench.path.maps.clone();
    let (row, exported) =
        (0..).find_map(|row| Some((row, sessions::export(&*maps, row)?))).unwrap();
    let id = sessions::NatSession::get(&*maps, row).unwrap().state().backend();
    let complete = |bench: &mut Bench| _ = flow.complete(bench);
    assert_eq!(
        races.run(&mut bench, &[0], complete, |arrays| sessions::import(arrays, &exported, id)),
        Ok(row)
    );
    bench.wait(1000);
    races.run(&mut bench, &[0], |bench| flow.works(bench), |arrays| sessions::forget(arrays, row));
    flow.works(&mut bench);
}

fn a_udp_flow_that_speaks_as_its_port_is_taken_gets_no_other_clients_reply(races: &Races) {
    for is_old_client_overtaken in [false, true] {
        let mut bench = nat::cramped(Place::Native, "protocol = 'udp'");
        let source = Vec::from_iter((0..32).map(|n| nat::query(&mut bench, n)))[0].unwrap();
        nat::reply(&mut bench, source);
        bench.wait(3);
        let (loser, winner) = if is_old_client_overtaken { (0, 100) } else { (100, 0) };
        let rival = |bench: &mut Bench| assert_eq!(nat::query(bench, winner), Some(source));
        assert!(
            races
                .send(&mut bench, &[0], &Ip::udp(stranger(loser), V4.service(), b"?"), rival)
                .is_none()
        );
        assert_eq!(nat::reply(&mut bench, source), Some(stranger(winner).ip()));
    }
}

/// The lines under `folder` that call `Arrays::exchange`.
fn exchanges_in(folder: &Path) -> Vec<(PathBuf, u32)> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let of_file = |path: PathBuf| {
        let text = std::fs::read_to_string(&path).unwrap();
        let lines = (1..).zip(text.lines()).filter(|(_, line)| line.contains(".exchange("));
        lines.map(|(number, _)| (path.clone(), number)).collect()
    };
    paths.flat_map(|path| if path.is_dir() { exchanges_in(&path) } else { of_file(path) }).collect()
}

#[test]
fn every_compare_and_swap_loses_in_some_race_and_no_flow_suffers() {
    let races = Races::default();
    a_flow_whose_place_is_taken_is_recorded_in_another(&races);
    a_moved_flow_keeps_its_entry_and_its_slots_mark(&races);
    the_daemons_sweeps_clear_nothing_that_has_just_been_written(&races);
    two_checks_cannot_register_one_port(&races);
    two_datagrams_get_different_fragment_ids(&races);
    a_port_goes_to_one_flow_and_the_loser_searches_on(&races);
    a_cpu_that_stalls_while_it_opens_a_flow_joins_it_to_no_other(&races);
    a_flow_whose_place_in_the_index_is_taken_gets_another(&races);
    a_change_of_phase_is_not_lost_to_a_new_deadline(&races);
    a_udp_flow_that_speaks_as_its_port_is_taken_gets_no_other_clients_reply(&races);
    a_session_that_has_moved_on_is_neither_ended_nor_set_back(&races);
    assert_eq!(
        races.0.into_inner(),
        BTreeSet::from_iter(exchanges_in(Path::new("crates/packet/src")))
    );
}
