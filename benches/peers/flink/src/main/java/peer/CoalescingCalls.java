package peer;

import java.io.IOException;
import java.util.ArrayDeque;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.streaming.api.functions.async.ResultFuture;
import peer.ColorsJob.Answers;
import peer.ColorsJob.Color;

/**
 * Coalesces by hand: a key has one record whose calls are under way, and one that waits, which a newer record replaces.
 * Both are unfinished elements of the async operator, so a checkpoint holds them.
 */
final class CoalescingCalls extends Calls {
    private record Change(long value, ResultFuture<Answers> result) {}

    private final String progressFile;
    private transient Progress superseded;
    private transient Map<String, Change> newest;
    private transient Set<String> running;
    /** The keys that have a waiting record and no running one, oldest first. */
    private transient ArrayDeque<String> ready;

    CoalescingCalls(int port, int connections, String progressFile) {
        super(port, connections);
        this.progressFile = progressFile;
    }

    @Override
    public void open(OpenContext context) throws IOException {
        super.open(context);
        superseded = new Progress(progressFile);
        newest = new HashMap<>();
        running = new HashSet<>();
        ready = new ArrayDeque<>();
    }

    @Override
    public void asyncInvoke(Color color, ResultFuture<Answers> result) {
        String name = color.name;
        Change change = new Change(color.value, result);
        loop.execute(() -> {
            Change older = newest.put(name, change);
            if (older != null) {
                older.result.complete(List.of());
                superseded.add(1);
            } else if (!running.contains(name)) {
                ready.add(name);
                startReady();
            }
        });
    }

    /** Runs one record more than fill the pool, so that no connection is ever idle. */
    private void startReady() {
        while (running.size() <= connections / 2 && !ready.isEmpty()) {
            String name = ready.poll();
            Change change = newest.remove(name);
            running.add(name);
            ask(name, change.value, change.result, () -> {
                running.remove(name);
                if (newest.containsKey(name)) {
                    ready.add(name);
                }
                startReady();
            });
        }
    }
}
