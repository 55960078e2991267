import io.netty.bootstrap.Bootstrap;
import io.netty.bootstrap.ServerBootstrap;
import io.netty.buffer.ByteBuf;
import io.netty.buffer.PooledByteBufAllocator;
import io.netty.buffer.Unpooled;
import io.netty.channel.AdaptiveRecvByteBufAllocator;
import io.netty.channel.Channel;
import io.netty.channel.ChannelFuture;
import io.netty.channel.ChannelFutureListener;
import io.netty.channel.ChannelHandler;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandlerAdapter;
import io.netty.channel.ChannelInitializer;
import io.netty.channel.ChannelOption;
import io.netty.channel.EventLoopGroup;
import io.netty.channel.WriteBufferWaterMark;
import io.netty.channel.epoll.Epoll;
import io.netty.channel.epoll.EpollEventLoopGroup;
import io.netty.channel.epoll.EpollServerSocketChannel;
import io.netty.channel.epoll.EpollSocketChannel;
import io.netty.channel.nio.NioEventLoopGroup;
import io.netty.channel.socket.nio.NioServerSocketChannel;
import io.netty.channel.socket.nio.NioSocketChannel;
import io.netty.handler.codec.LineBasedFrameDecoder;
import java.net.InetSocketAddress;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.Consumer;

/** Usage: version, or (echo | forward | bulk | lines | gathered-lines) LISTEN [BACKEND...]. One loop does it all. */
public final class NettyServer {
    private static final boolean EPOLL = Epoll.isAvailable();
    private static final int KIB = 1024;

    private final EventLoopGroup loop = EPOLL ? new EpollEventLoopGroup(1) : new NioEventLoopGroup(1);
    private final Bootstrap dialler = new Bootstrap();
    private final ServerBootstrap acceptor = new ServerBootstrap();
    private final InetSocketAddress[] backends;
    private int nextBackend;

    public static void main(String[] arguments) throws InterruptedException {
        if (arguments[0].equals("version")) {
            System.out.printf("%s (%s), Java %s%n", Channel.class.getPackage().getImplementationVersion(),
                    EPOLL ? "epoll" : "NIO", System.getProperty("java.version"));
            return;
        }
        InetSocketAddress[] backends =
                Arrays.stream(arguments).skip(2).map(NettyServer::address).toArray(InetSocketAddress[]::new);
        new NettyServer(backends).serve(arguments[0], address(arguments[1]));
    }

    private static InetSocketAddress address(String text) {
        String[] parts = text.split(":");
        return new InetSocketAddress(parts[0], Integer.parseInt(parts[1]));
    }

    private NettyServer(InetSocketAddress[] backends) {
        this.backends = backends;
        dialler.group(loop).channelFactory(() -> EPOLL ? new EpollSocketChannel() : new NioSocketChannel());
        acceptor.group(loop).channel(EPOLL ? EpollServerSocketChannel.class : NioServerSocketChannel.class);
        option(ChannelOption.ALLOCATOR, PooledByteBufAllocator.DEFAULT);
    }

    private <T> void option(ChannelOption<T> option, T value) {
        dialler.option(option, value);
        acceptor.childOption(option, value);
    }

    private void serve(String mode, InetSocketAddress address) throws InterruptedException {
        if (mode.equals("bulk") || mode.endsWith("lines")) {
            AdaptiveRecvByteBufAllocator largeReads = new AdaptiveRecvByteBufAllocator(64, 64 * KIB, 256 * KIB);
            option(ChannelOption.RCVBUF_ALLOCATOR, largeReads.maxMessagesPerRead(4));
            option(ChannelOption.WRITE_BUFFER_WATER_MARK, new WriteBufferWaterMark(1024 * KIB, 2048 * KIB));
        }
        switch (mode) {
            case "echo":
                onAccept(client -> client.pipeline().addLast(new Relay(client)));
                break;
            case "lines":
            case "gathered-lines":
                LineBalancer balancer = new LineBalancer(mode.equals("gathered-lines"));
                for (InetSocketAddress backend : backends) {
                    balancer.add(dialler.clone().handler(balancer.backpressure()).connect(backend).sync().channel());
                }
                onAccept(client -> client.pipeline().addLast(new LineBasedFrameDecoder(1024 * KIB, false, true), balancer));
                break;
            default:
                acceptor.childOption(ChannelOption.AUTO_READ, false);
                onAccept(this::forward);
        }
        acceptor.bind(address).sync().channel().closeFuture().sync();
    }

    private void onAccept(Consumer<Channel> initialize) {
        acceptor.childHandler(new ChannelInitializer<Channel>() {
            @Override
            protected void initChannel(Channel client) {
                initialize.accept(client);
            }
        });
    }

    private void forward(Channel client) {
        nextBackend = (nextBackend + 1) % backends.length;
        ChannelFuture dial = dialler.clone().handler(new Relay(client)).connect(backends[nextBackend]);
        client.pipeline().addLast(new Relay(dial.channel()));
        dial.addListener(done -> {
            if (done.isSuccess()) {
                client.config().setAutoRead(true);
            } else {
                client.close();
            }
        });
    }

    /** Writes what it reads to a peer, and pauses the peer while its own channel is full. */
    private static final class Relay extends ChannelInboundHandlerAdapter {
        private final Channel peer;

        Relay(Channel peer) {
            this.peer = peer;
        }

        @Override
        public void channelRead(ChannelHandlerContext context, Object bytes) {
            peer.write(bytes, peer.voidPromise());
        }

        @Override
        public void channelReadComplete(ChannelHandlerContext context) {
            peer.flush();
        }

        @Override
        public void channelWritabilityChanged(ChannelHandlerContext context) {
            peer.config().setAutoRead(context.channel().isWritable());
        }

        @Override
        public void channelInactive(ChannelHandlerContext context) {
            if (peer.isActive()) {
                peer.writeAndFlush(Unpooled.EMPTY_BUFFER).addListener(ChannelFutureListener.CLOSE);
            }
        }

        @Override
        public void exceptionCaught(ChannelHandlerContext context, Throwable cause) {
            System.err.println(cause);
            context.close();
        }
    }

    /**
     * Sends lines round robin over persistent connections. It can gather each backend's lines in one
     * buffer, which costs less than the usual write for each line. Either way, it flushes once a read.
     */
    @ChannelHandler.Sharable
    private static final class LineBalancer extends ChannelInboundHandlerAdapter {
        private static final int BATCH = 256 * KIB;

        private static final class Backend {
            Channel channel;
            ByteBuf batch;

            void write() {
                if (batch != null) {
                    channel.write(batch, channel.voidPromise());
                    batch = null;
                }
            }
        }

        private final List<Backend> backends = new ArrayList<>();
        private final List<Channel> clients = new ArrayList<>();
        private final boolean gathers;
        private int next;

        LineBalancer(boolean gathers) {
            this.gathers = gathers;
        }

        void add(Channel channel) {
            Backend backend = new Backend();
            backend.channel = channel;
            backends.add(backend);
        }

        /** For a backend's pipeline: pauses the clients while any backend is full. */
        ChannelHandler backpressure() {
            return new ChannelInboundHandlerAdapter() {
                @Override
                public void channelWritabilityChanged(ChannelHandlerContext context) {
                    boolean room = backends.stream().allMatch(backend -> backend.channel.isWritable());
                    clients.forEach(client -> client.config().setAutoRead(room));
                }
            };
        }

        @Override
        public void channelActive(ChannelHandlerContext context) {
            clients.add(context.channel());
        }

        @Override
        public void channelInactive(ChannelHandlerContext context) {
            clients.remove(context.channel());
        }

        @Override
        public void channelRead(ChannelHandlerContext context, Object message) {
            ByteBuf line = (ByteBuf) message;
            Backend backend = backends.get(next);
            next = next + 1 == backends.size() ? 0 : next + 1;
            if (!gathers) {
                backend.channel.write(line, backend.channel.voidPromise());
                return;
            }
            if (backend.batch == null || backend.batch.writableBytes() < line.readableBytes()) {
                backend.write();
                backend.batch = context.alloc().ioBuffer(BATCH);
            }
            backend.batch.writeBytes(line);
            line.release();
        }

        @Override
        public void channelReadComplete(ChannelHandlerContext context) {
            for (Backend backend : backends) {
                backend.write();
                backend.channel.flush();
            }
        }
    }
}
