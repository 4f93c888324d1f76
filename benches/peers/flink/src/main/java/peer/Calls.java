package peer;

import io.netty.buffer.ByteBufUtil;
import io.netty.channel.Channel;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.EventLoop;
import io.netty.channel.SimpleChannelInboundHandler;
import io.netty.handler.codec.http.HttpContent;
import io.netty.handler.codec.http.HttpDecoderConfig;
import io.netty.handler.codec.http.HttpObject;
import io.netty.handler.codec.http.HttpResponse;
import io.netty.handler.codec.http.HttpResponseDecoder;
import io.netty.handler.codec.http.LastHttpContent;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayDeque;
import java.util.List;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.streaming.api.functions.async.ResultFuture;
import org.apache.flink.streaming.api.functions.async.RichAsyncFunction;
import peer.ColorsJob.Answers;
import peer.ColorsJob.Color;

/** Makes a record's two calls at once, on a pool of keep-alive connections that only the Netty thread touches. */
class Calls extends RichAsyncFunction<Color, Answers> {
    private static final long CLEARING_VALUE = 4;

    private record Call(boolean square, long value, Answers answers, ResultFuture<Answers> result, Runnable then) {}

    private final int port;
    final int connections;
    transient EventLoop loop;
    private transient ArrayDeque<Connection> idle;
    private transient ArrayDeque<Call> waiting;

    Calls(int port, int connections) {
        this.port = port;
        this.connections = connections;
    }

    @Override
    public void open(OpenContext context) throws IOException {
        loop = Network.loop();
        idle = new ArrayDeque<>();
        waiting = new ArrayDeque<>();
        for (int i = 0; i < connections; i++) {
            var connection = new Connection();
            var decoder = new HttpResponseDecoder(new HttpDecoderConfig().setValidateHeaders(false));
            connection.channel = Network.connect(port, decoder, connection);
            idle.push(connection);
        }
    }

    @Override
    public void asyncInvoke(Color color, ResultFuture<Answers> result) {
        String name = color.name;
        long value = color.value;
        loop.execute(() -> ask(name, value, result, () -> {}));
    }

    /** Completes a record, and then runs `then`. Only for the Netty thread. */
    void ask(String name, long value, ResultFuture<Answers> result, Runnable then) {
        Answers answers = new Answers();
        answers.name = name;
        if (value == CLEARING_VALUE) {
            result.complete(List.of(answers));
            loop.execute(then);
            return;
        }
        start(new Call(true, value, answers, result, then));
        start(new Call(false, value, answers, result, then));
    }

    private void start(Call call) {
        if (idle.isEmpty()) {
            waiting.add(call);
        } else {
            idle.pop().send(call);
        }
    }

    private final class Connection extends SimpleChannelInboundHandler<HttpObject> {
        private Channel channel;
        private Call call;
        private String text;

        void send(Call next) {
            call = next;
            text = "";
            String body = "{\"value\":" + call.value + "}";
            String request = "POST " + (call.square ? "/square" : "/is_prime") + " HTTP/1.1\r\n"
                    + "host: 127.0.0.1\r\ncontent-type: application/json\r\n"
                    + "content-length: " + body.length() + "\r\n\r\n" + body;
            channel.writeAndFlush(ByteBufUtil.writeAscii(channel.alloc(), request), channel.voidPromise());
        }

        @Override
        protected void channelRead0(ChannelHandlerContext context, HttpObject part) throws IOException {
            if (part instanceof HttpResponse head && head.status().code() != 200) {
                throw new IOException("the API answered " + head.status());
            }
            if (part instanceof HttpContent content) {
                text = text.concat(content.content().toString(StandardCharsets.UTF_8));
            }
            if (part instanceof LastHttpContent) {
                finish();
            }
        }

        private void finish() {
            Answers answers = call.answers;
            if (call.square) {
                answers.square = text;
            } else {
                answers.isPrime = text;
            }
            if (answers.square != null && answers.isPrime != null) {
                call.result.complete(List.of(answers));
                call.then.run();
            }
            if (waiting.isEmpty()) {
                call = null;
                idle.push(this);
            } else {
                send(waiting.poll());
            }
        }

        @Override
        public void exceptionCaught(ChannelHandlerContext context, Throwable cause) {
            if (call != null) {
                call.result.completeExceptionally(cause);
            }
        }
    }
}
