package peer;

import java.time.Duration;
import java.util.concurrent.TimeUnit;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.initializer.OffsetsInitializer;
import org.apache.flink.streaming.api.datastream.AsyncDataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.util.ParameterTool;

/** The colors job on Flink, in one JVM: Kafka, keyed change detection, two calls at once, Redis. */
public final class ColorsJob {
    /** Room for two records of every key, so that the coalescing job never stops reading. */
    private static final int WAITING_RECORDS = 100_000;

    /** The fields of a record that the job reads. */
    public static final class Color {
        public String name;
        public long value;
    }

    /** What to store for a color; both are null when it is cleared. */
    public static final class Answers {
        public String name;
        public String square;
        public String isPrime;
    }

    public static void main(String[] arguments) throws Exception {
        ParameterTool options = ParameterTool.fromArgs(arguments);
        int parallelism = options.getInt("parallelism");
        int connections = options.getInt("in-flight") / parallelism;
        String progress = options.getRequired("progress");

        Configuration config = new Configuration();
        // Here --flink.NAME VALUE sets any Flink option, and --kafka.NAME VALUE any consumer property.
        var source = KafkaSource.<Color>builder();
        options.toMap().forEach((name, value) -> {
            if (name.startsWith("flink.")) {
                config.setString(name.substring("flink.".length()), value);
            } else if (name.startsWith("kafka.")) {
                source.setProperty(name.substring("kafka.".length()), value);
            }
        });
        source.setTopics(options.getRequired("topic"))
                .setStartingOffsets(OffsetsInitializer.earliest())
                .setDeserializer(new ColorParser());

        var environment = StreamExecutionEnvironment.createLocalEnvironment(parallelism, config);
        environment.enableCheckpointing(Duration.ofSeconds(1).toMillis());

        var changes = environment
                .fromSource(source.build(), WatermarkStrategy.noWatermarks(), "colors")
                .keyBy(color -> color.name, Types.STRING)
                .filter(new Changed(progress));

        // The pool bounds the calls. The operator holds twice the records that fill it, so that it never runs dry.
        // A timeout of 0 spares Flink a timer for each record.
        int port = options.getInt("api-port");
        var answers = switch (options.getRequired("mode")) {
            case "ordered" -> AsyncDataStream.orderedWait(
                    changes, new Calls(port, connections), 0, TimeUnit.SECONDS, connections);
            case "unordered" -> AsyncDataStream.unorderedWait(
                    changes, new Calls(port, connections), 0, TimeUnit.SECONDS, connections);
            case "coalescing" -> AsyncDataStream.unorderedWait(
                    changes, new CoalescingCalls(port, connections, progress), 0, TimeUnit.SECONDS, WAITING_RECORDS);
            default -> throw new IllegalArgumentException("no such mode");
        };
        answers.sinkTo(new RedisSink(options.getInt("redis-port"), progress));

        environment.execute("colors");
    }
}
