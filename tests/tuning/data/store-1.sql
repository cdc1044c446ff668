PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE results (
        function TEXT, target TEXT, threads INTEGER, sizes TEXT, origin TEXT, record TEXT,
        PRIMARY KEY (function, target, threads, sizes, origin));
INSERT INTO "results" VALUES('b2bb8947a108ecda07139453db2b0d8598cdb93012922051b4a451b4c8136aa6','x86_64/128/x86-64',2,'{}','the rules'' parameters','{"function": "b2bb8947a108ecda07139453db2b0d8598cdb93012922051b4a451b4c8136aa6", "target": "x86_64/128/x86-64", "threads": 2, "sizes": {}, "name": "double", "origin": "the rules'' parameters", "space": "0000000000000000000000000000000000000000000000000000000000000000", "trace": {"version": 1, "steps": [{"call": "get_block", "args": ["Y"], "kwargs": {}, "result": "b0"}, {"call": "get_loops", "args": [{"ref": "b0"}], "kwargs": {}, "result": ["l1"]}, {"call": "split", "args": [{"ref": "l1"}, [null, 16]], "kwargs": {}, "result": ["l2", "l3"]}]}, "parameters": {"Y.unroll": 1}, "speedup": 1.5, "seconds": 2e-06, "default_seconds": 3e-06, "budget": 10.0, "date": "2026-12-25"}');
CREATE TABLE trials (
        function TEXT, target TEXT, threads INTEGER, sizes TEXT, space TEXT, parameters TEXT, outcome TEXT,
        PRIMARY KEY (function, target, threads, sizes, space, parameters));
INSERT INTO "trials" VALUES('b2bb8947a108ecda07139453db2b0d8598cdb93012922051b4a451b4c8136aa6','x86_64/128/x86-64',2,'{}','0000000000000000000000000000000000000000000000000000000000000000','{"Y.unroll": 1}','{"parameters": {"Y.unroll": 1}, "status": "ok", "seconds": 2e-06, "speedup": 1.5, "detail": ""}');
COMMIT;
